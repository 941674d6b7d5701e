"""`compare --search`, beside a race of all layouts."""

import json
import math
import shutil
import subprocess
import sys
import time
from statistics import mean, pvariance
from typing import Any, NamedTuple

from harness import PROGRAM, ROOT, SCRATCH, TIMEOUT_SECONDS, print_table

DENSE_LAYOUTS = ["fsdp=2", "ddp=2", "tp=2", "cp=2", "pp=2"]
EXPERT_LAYOUTS = [*DENSE_LAYOUTS, "fsdp=2,ep=2", "tp=2,ep=2", "cp=2,ep=2", "tp=2,etp=2"]


def race(workload: str, *flags: str) -> tuple[dict[str, Any], float]:
    """The report of a race on two ranks, and its wall time."""
    shutil.rmtree(SCRATCH, ignore_errors=True)
    command = [str(PROGRAM), "compare", f"bench/workloads/{workload}.toml", f"--job.dump_folder={SCRATCH}"]
    command += ["--job.device=cpu", "--nproc=2", "--json", *flags]
    began = time.perf_counter()
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return json.loads(result.stdout), time.perf_counter() - began


class Pace(NamedTuple):
    speed: float
    spread: float
    layout: str

    def __str__(self) -> str:
        return f"`{self.layout}`: {self.speed:,.0f} ± {self.spread:,.0f}"


def pooled_pace(runs: tuple[dict[str, Any], ...]) -> Pace:
    """One layout's speed over several races, and the standard deviation over all their steps."""
    speeds = [run["job_wps"] for run in runs]
    variance = pvariance(speeds) + mean(run["job_wps_spread"] ** 2 for run in runs)
    return Pace(mean(speeds), math.sqrt(variance), runs[0]["layout"])


def search(dtype_flag: str, rounds: int) -> None:
    """The winner of `compare --search` on two ranks, in further races against all their layouts."""
    rows = []
    for workload, layouts in {"debug": DENSE_LAYOUTS, "small": DENSE_LAYOUTS, "experts": EXPERT_LAYOUTS}.items():
        searched, search_seconds = race(workload, dtype_flag, "--search")
        chosen = next(run for run in searched["runs"] if run["run"] == searched["fastest"])
        flags = [dtype_flag, f"--training.steps={chosen['steps']}", *(f"--layout={layout}" for layout in layouts)]
        reports, seconds = zip(*(race(workload, *flags) for _ in range(rounds)), strict=True)
        # The winner's speed is that of these races too, since its own timing tends to be lucky.
        paces = [pooled_pace(runs) for runs in zip(*(report["runs"] for report in reports), strict=True)]
        winner = next(pace for pace in paces if pace.layout == chosen["layout"])
        best = max(paces)
        is_best = best.speed - winner.speed <= math.hypot(best.spread, winner.spread)
        times = [f"{len(searched['runs'])} in {search_seconds:.0f} s", f"{len(layouts)} in {mean(seconds):.0f} s"]
        rows.append([f"`{workload}`", str(winner), str(best), "yes" if is_best else "no", *times])
    heading = ["Workload", "The search's winner, tokens/s", "The best of all", "Within the spread"]
    print_table([*heading, "Layouts searched", "All layouts"], rows)
