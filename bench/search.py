"""`compare --search`, beside a race of all layouts."""

import json
import math
import shutil
import subprocess
import sys
import time
from typing import Any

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


def fastest(report: dict[str, Any]) -> dict[str, Any]:
    return next(run for run in report["runs"] if run["run"] == report["fastest"])


def pace(run: dict[str, Any]) -> str:
    return f"`{run['layout']}`: {run['job_wps']:,.0f} ± {run['job_wps_spread']:,.0f}"


def search(dtype_flag: str, _rounds: int) -> None:
    """The winner of `compare --search` on two ranks, in a second race against all their layouts."""
    rows = []
    for workload, layouts in {"debug": DENSE_LAYOUTS, "small": DENSE_LAYOUTS, "experts": EXPERT_LAYOUTS}.items():
        searched, search_seconds = race(workload, dtype_flag, "--search")
        steps = f"--training.steps={fastest(searched)['steps']}"
        full, full_seconds = race(workload, dtype_flag, steps, *(f"--layout={layout}" for layout in layouts))
        # Both speeds are those of the second race, since a winner's own timing tends to be lucky.
        winner = next(run for run in full["runs"] if run["layout"] == fastest(searched)["layout"])
        best = fastest(full)
        is_best = best["job_wps"] - winner["job_wps"] <= math.hypot(best["job_wps_spread"], winner["job_wps_spread"])
        times = [f"{len(searched['runs'])} in {search_seconds:.0f} s", f"{len(layouts)} in {full_seconds:.0f} s"]
        rows.append([f"`{workload}`", pace(winner), pace(best), "yes" if is_best else "no", *times])
    heading = ["Workload", "The search's winner, tokens/s", "The best of all", "Within the spread"]
    print_table([*heading, "Layouts searched", "All layouts"], rows)
