"""Runs meshtrain and torchtitan on a workload, and reads what they logged."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "build/bin/meshtrain"
SCRATCH = ROOT / "outputs/bench"
TIMEOUT_SECONDS = 1800
# They keep torchtitan's allocator from returning memory.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184", "MALLOC_TOP_PAD_": "268435456"}


@dataclass
class Run:
    rows: list[dict[str, float]]
    output: str

    @property
    def fastest_seconds(self) -> float:
        return min(row["step_seconds"] for row in self.rows)

    @property
    def fastest(self) -> dict[str, float]:
        return min(self.rows, key=lambda row: row["step_seconds"])

    @property
    def memory_gib(self) -> float:
        return max(row["memory_gib"] for row in self.rows)


def make_tokens() -> None:
    """Ids below 1,000, with the skew of words in text."""
    weights = 1 / np.arange(1, 1001)
    tokens = np.random.default_rng(0).choice(1000, size=500_000, p=weights / weights.sum())
    tokens.astype("<u2").tofile(ROOT / "bench/tokens.bin")


def execute(command: list[str], environment: dict[str, str] | None = None) -> str:
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{output[-3000:]}")
    return output


def train(program: list[str], workload: str, flags: str, environment: dict[str, str], fresh: bool) -> Run:
    if fresh:
        shutil.rmtree(SCRATCH, ignore_errors=True)
    command = [*program, f"bench/workloads/{workload}.toml", f"--job.dump_folder={SCRATCH}", *flags.split()]
    output = execute(command, environment)
    return Run([json.loads(line) for line in (SCRATCH / "metrics.jsonl").read_text().splitlines()], output)


def meshtrain(workload: str, flags: str = "", fresh: bool = True) -> Run:
    return train([str(PROGRAM), "train"], workload, flags, {"CUDA_VISIBLE_DEVICES": ""}, fresh)


def torchtitan(workload: str, flags: str = "") -> Run:
    return train([sys.executable, "bench/torchtitan_cpu.py"], workload, flags, PEER_ALLOCATOR, fresh=True)


@dataclass
class Usage:
    peak_kib: int
    page_faults: int


# A process's peak starts at its parent's, so a small process has to be the parent.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_minflt)
"""


def usage_of(*arguments: str) -> Usage:
    output = execute([sys.executable, "-S", "-c", MEASURE, str(PROGRAM), *arguments])
    return Usage(*map(int, output.splitlines()[-1].split()))


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def best(runs: list[Run]) -> Run:
    return min(runs, key=lambda run: run.fastest_seconds)


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)
