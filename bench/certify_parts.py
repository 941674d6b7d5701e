"""The four parts of bench/certify.py. They need only Python's own library, and PyTorch for the peer."""

import contextlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness import ROOT, Run, make_tokens, read_metrics

PROFILE = "profile.json"


class PartFailed(Exception):
    """Its message says what went wrong."""


@dataclass
class Machine:
    program: Path
    tests: Path
    variables: dict[str, str]  # for those two
    under: list[str]  # the command that starts them, if any
    gpus: int
    scratch: Path
    changes: list[str]  # to the benchmark's config


@dataclass
class Part:
    name: str
    limit: float
    folder: Path
    deadline: float = 0
    seconds: float = 0
    result: str = "not run"
    findings: list[str] = field(default_factory=list)
    slower_paths: list[str] = field(default_factory=list)

    def execute(self, command: list[str], variables: dict[str, str] | None = None) -> tuple[int, list[str]]:
        """Returns the status and the output, which also goes to the log. It throws at the part's deadline."""
        with (self.folder / f"{self.name}.log").open("a+", errors="replace") as log:
            print("$", shlex.join(command), file=log, flush=True)
            start = log.tell()
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = process.wait(max(0, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                # A process that is stuck in the GPU's driver may never end, so nothing waits for it.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(start)
            lines = log.read().splitlines()
        self.slower_paths += [line for line in lines if re.match("slower path: |warning: .* failed its check", line)]
        if status is None:
            raise PartFailed(failure_of(f"It did not end within its {self.limit:.0f} s", lines))
        return status, lines

    def train(self, command: list[str], folder: Path, variables: dict[str, str] | None = None) -> Run:
        status, lines = self.execute([*command, f"--job.dump_folder={folder}"], variables)
        if status != 0:
            raise PartFailed(failure_of(f"The run `{folder.name}` ended with status {status}", lines))
        return Run(read_metrics(folder), "\n".join(lines))


def failure_of(summary: str, output: list[str]) -> str:
    return "\n".join([f"{summary}. Its last lines are:", *output[-15:]])


def check(part: Part, machine: Machine) -> None:
    """Two ranks are the fewest that try each axis, so they share a GPU if there is only one."""
    ranks = [f"--nproc={machine.gpus}"] if machine.gpus > 1 else ["--nproc=2", "--debug.share_gpu"]
    # With these, a hung collective is named by meshtrain or NCCL before the part's limit ends it.
    timeouts = [f"--comm.{name}_timeout_seconds={math.ceil(0.4 * part.limit)}" for name in ("init", "train")]
    command = [*machine.under, str(machine.program), "check", *ranks, *timeouts]
    status, lines = part.execute(command, {"NCCL_DEBUG": "WARN"} | machine.variables)
    part.findings += lines
    if status != 0:
        failed = [line.removeprefix("FAILED").strip().partition(":")[0] for line in lines if line.startswith("FAILED")]
        raise PartFailed(f"These checks failed: {', '.join(failed)}" if failed else f"It ended with status {status}")


def tests(part: Part, machine: Machine) -> None:
    if not machine.tests.exists():
        raise PartFailed(f"There is no {machine.tests.name}. The wheel of `make wheel CUDA=1` has the tests")
    variables = machine.variables | {"MESHTRAIN_TEST_PROGRAM": str(machine.program)}
    variables["MESHTRAIN_TEST_GPU"] = "1" if machine.gpus else "auto"
    results = machine.scratch / "tests.json"
    # A GPU's time should not go to the layouts that `check` has tried, or to our kernels on the host.
    left_out = "ReferenceRun.*" + (":*GpuCodeOnHost*:*InFibers*" if machine.gpus else "")
    flags = [f"--gtest_filter=*Gpu*-{left_out}", f"--gtest_output=json:{results}"]
    status, lines = part.execute([*machine.under, str(machine.tests), *flags], variables)
    if not results.exists():
        raise PartFailed(failure_of(f"The tests ended with status {status}", lines))
    cases = [case for suite in json.loads(results.read_text())["testsuites"] for case in suite["testsuite"]]
    failed = [case for case in cases if "failures" in case]
    skipped = sum(case["result"] == "SKIPPED" for case in cases)
    passed = len(cases) - len(failed) - skipped
    part.findings.append(f"{passed} passed, {len(failed)} failed, {skipped} skipped.")
    for case in failed:
        reason = " ".join(case["failures"][0]["failure"].split("\n")[1:4])
        part.findings.append(f"FAILED {case['classname']}.{case['name']}: {reason}")
    if status != 0 or passed == 0:
        raise PartFailed(f"{len(failed)} tests failed, and the status is {status}")


def training(part: Part, machine: Machine) -> None:
    """Trains the demo on the manual, and then again from the checkpoint in the middle of that run."""
    middle, compared, tolerance = 40, 5, 0.01
    command = [*machine.under, str(machine.program), "train", "configs/demo.toml", "--training.dataset_path=docs/*.md"]
    command += [f"--training.steps={2 * middle}", f"--checkpoint.interval={middle}", "--metrics.log_freq=1"]
    whole = part.train(command, machine.scratch / "whole", machine.variables)
    saved = f"checkpoint/step-{middle}"
    shutil.copytree(machine.scratch / "whole" / saved, machine.scratch / "resumed" / saved)
    resumed = part.train(command, machine.scratch / "resumed", machine.variables)

    first, last = whole.rows[0]["loss"], whole.rows[-1]["loss"]
    # A GPU's sums have no fixed order, so two runs drift apart, and only the first steps can be compared.
    pairs = list(zip(whole.rows[middle : middle + compared], resumed.rows[:compared], strict=True))
    difference = max(abs(one["loss"] - other["loss"]) for one, other in pairs)
    part.findings += [line for line in whole.output.splitlines() if line.startswith("device:")]
    part.findings.append(f"The loss went from {first:.3f} to {last:.3f} in {2 * middle} steps.")
    part.findings.append(f"After a resume from step {middle}, {compared} losses are within {difference:.1e} of those.")
    if resumed.rows[0]["step"] != middle + 1 or not difference <= tolerance:
        raise PartFailed(f"The resumed run is not within {tolerance} of the other")
    # The frequencies of the bytes alone give about 3.2.
    if not last < 3:
        raise PartFailed("The model has not learned the text")


def describe_profile(path: Path, needs_kernels: bool) -> list[str]:
    """Lists where the step's time went: by kernel on a GPU, and else by the host's spans, which nest."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    kernels = [event for event in events if event["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")]
    if needs_kernels and not kernels:
        raise PartFailed(f"{PROFILE} has none of the GPU's kernels. Another profiler may be holding CUPTI")
    events = kernels or events
    step = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    durations = defaultdict(list)
    for event in events:
        durations[event["name"]].append(event["dur"])
    busy = f", and its kernels add up to {sum(event['dur'] for event in kernels) / step:.0%} of that" if kernels else ""
    lines = ["", f"The step in {PROFILE} takes {step / 1000:,.1f} ms{busy}."]
    lines.append(f"{'share':>6} {'ms':>9} {'calls':>6}  {'kernel' if kernels else 'span of the host'}")
    for name, each in sorted(durations.items(), key=lambda item: -sum(item[1]))[:40]:
        lines.append(f"{sum(each) / step:6.1%} {sum(each) / 1000:9.2f} {len(each):6}  {name[:120]}")
    return lines


# It stands in for the 1B model where there is no GPU.
SMALL_MODEL = (
    "--model.dim=128 --model.n_layers=2 --model.n_heads=2 --model.n_kv_heads=1 --model.ffn_hidden_dim=256 "
    "--model.vocab_size=1024 --training.seq_len=128"
)


def benchmark(part: Part, machine: Machine) -> None:
    """Times the 1B flavor on one GPU, and then the same model under torch.compile. Its speed is not judged."""
    steps = 10
    make_tokens(machine.scratch / "tokens.bin")
    config = ["bench/workloads/gpu.toml", f"--training.dataset_path={machine.scratch / 'tokens.bin'}"]
    config += [*([] if machine.gpus else SMALL_MODEL.split()), *machine.changes, f"--training.steps={steps}"]
    # Only the last step is profiled, and the fastest counts.
    flags = ["--checkpoint.no_enable", "--profiling.enable_profiling", f"--profiling.profile_freq={steps}"]
    flags += [] if machine.gpus else ["--job.device=auto"]
    command = [*machine.under, str(machine.program), "train", *config, *flags]
    ours = part.train(command, machine.scratch / "ours", machine.variables)
    shutil.copy(machine.scratch / f"ours/profile_traces/step-{steps}.json", part.folder / PROFILE)

    def describe(name: str, run: Run) -> str:
        mfu = ours.fastest["mfu"] * run.fastest["wps"] / ours.fastest["wps"]
        return f"{name:<14} {run.fastest['wps']:9,.0f} tokens/s, {mfu:5.1f}% MFU, {run.memory_gib:5.1f} GiB"

    part.findings += [line for line in ours.output.splitlines() if line.startswith(("device:", "warning:"))]
    part.findings.append(describe("meshtrain", ours))
    try:
        if not all(row["loss"] is not None and math.isfinite(row["loss"]) for row in ours.rows):
            raise PartFailed("A loss is not finite")
        command = [sys.executable, "bench/pytorch_peer.py", *config, *([] if machine.gpus else ["--job.device=cpu"])]
        peer = part.train(command, machine.scratch / "peer")
        ratio = ours.fastest["wps"] / peer.fastest["wps"]
        targets = "The targets on an H100 are 1.0, and 55% MFU." if machine.gpus else "Without a GPU that means little."
        part.findings += [describe("torch.compile", peer), f"meshtrain has {ratio:.2f} times its speed. {targets}"]
    finally:
        part.findings += describe_profile(part.folder / PROFILE, needs_kernels=machine.gpus > 0)


class Kind(NamedTuple):
    run: Callable[[Part, Machine], None]
    seconds: float


# In their order. The limits add up to 20 s less than nine minutes.
PARTS = {
    "check": Kind(check, 150),
    "tests": Kind(tests, 120),
    "training": Kind(training, 50),
    "benchmark": Kind(benchmark, 200),
}
