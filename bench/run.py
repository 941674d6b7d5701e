#!/usr/bin/env python3
"""The benchmarks of docs/performance.md, as Markdown. Run them with nothing else running."""

import argparse
import json
import os
import re
import shutil
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from accounting import accounting
from choices import choices
from experts import experts, experts_memory
from families import gemma
from harness import (
    PROGRAM,
    ROOT,
    SCRATCH,
    Run,
    best,
    execute,
    make_tokens,
    meshtrain,
    print_table,
    seconds_of,
    torchtitan,
    usage_of,
)
from hybrid import hybrid, hybrid_lengths
from optimizers import muon
from parts import collectives, gemm
from search import search
from tokenizing import tokenizing


def unmasked_flops_per_token(workload: str, flags: str) -> float:
    """Causal attention skips half of the model FLOPs, so it costs what those of half the length say."""
    path = f"bench/workloads/{workload}.toml"
    length = int(re.findall(r"seq_len ?= ?(\d+)", (ROOT / path).read_text() + flags)[-1])
    command = [str(PROGRAM), "plan", path, "--world-size=1", "--device=cpu", "--json", *flags.split()]
    return float(json.loads(execute([*command, f"--training.seq_len={length // 2}"]))["flops_per_token"])


def beside_torchtitan(cases: dict[str, tuple[str, str]], dtype_flag: str, rounds: int) -> None:
    """`cases` has a workload and its flags for each row."""
    compiled = "--compile.enable=true"
    # 0.5.0's defaults spend some time to save memory, so it also runs without them.
    unchunked = f"{compiled} --loss.num_chunks=1 --parallelism.fsdp_reshard_after_forward=never"
    modes = {
        "0.5.0": {"eager": "", "compiled": compiled, "compiled, unchunked": unchunked},
        "0.2.2": {"eager": "", "compiled": compiled},
    }
    rows, ratios = [], []
    for name, (workload, changes) in cases.items():
        # Both sides have warmed up after two steps.
        flags = f"{dtype_flag} {changes} --training.steps=4"
        ours: list[Run] = []
        peers: dict[tuple[str, str], list[Run]] = {(version, mode): [] for version in modes for mode in modes[version]}
        contenders = list(peers)
        for _ in range(rounds):
            ours.append(meshtrain(workload, flags))
            for version, mode in contenders:
                peers[version, mode].append(torchtitan(version, workload, f"{flags} {modes[version][mode]}"))
            # The later rounds repeat each release's fastest mode of the first.
            first = {peer: runs[0].fastest["wps"] for peer, runs in peers.items()}
            contenders = [max(((version, mode) for mode in modes[version]), key=first.__getitem__) for version in modes]
        step = best(ours).fastest
        peer_speeds = {peer: best(runs).fastest["wps"] for peer, runs in peers.items()}
        ratios.append(step["wps"] / max(peer_speeds.values()))
        memory = max(run.memory_gib for run in ours)
        peer_memory = min(run.memory_gib for runs in peers.values() for run in runs)
        speeds = [f"{step['wps']:,.0f}"]
        for version in modes:
            wps, mode = max((peer_speeds[version, mode], mode) for mode in modes[version])
            speeds.append(f"{wps:,.0f} ({mode})")
        peak = max(run.fastest["tflops"] * 1e12 / (run.fastest["mfu"] / 100) for run in ours)
        share = step["wps"] * unmasked_flops_per_token(workload, flags) / peak
        memories = [f"{memory:.2f} GiB", f"{memory / peer_memory:.2f}"]
        rows.append([name, *speeds, f"{ratios[-1]:.2f}", f"{share:.0%} of {peak / 1e9:.0f} GFLOP/s", *memories])
    heading = ["Workload", "Tokens/s", *(f"torchtitan {version}" for version in modes), "Speedup"]
    print_table([*heading, "Share of the peak", "Peak memory", "Memory ratio"], rows)
    print(f"Geometric mean: {geometric_mean(ratios):.2f}.\n")


def speed(dtype_flag: str, rounds: int) -> None:
    """Beside torchtitan and the cores' multiply-add peak."""
    beside_torchtitan({f"`{name}`": (name, "") for name in ("debug", "small", "wide")}, dtype_flag, rounds)


def shapes(dtype_flag: str, rounds: int) -> None:
    """The same on sizes that no tile divides."""
    flags = "--model.dim=576 --model.n_heads=6 --model.n_kv_heads=3 --model.n_layers=4 --model.vocab_size=50257"
    flags += " --training.seq_len=1000 --training.local_batch_size=2 --training.global_batch_size=2"
    beside_torchtitan({"Sequence 1,000, heads of 96, vocabulary 50,257": ("small", flags)}, dtype_flag, rounds)


def growth(dtype_flag: str, rounds: int) -> None:
    """Ten times the layers, the batch or the corpus."""
    tokens = np.fromfile(ROOT / "bench/tokens.bin", dtype="<u2")
    larger = ROOT / "outputs/bench-tokens.bin"
    larger.parent.mkdir(exist_ok=True)
    np.tile(tokens, 10).tofile(larger)
    cases = {
        "layers": "--model.n_layers=60",
        "batch": "--training.local_batch_size=20 --training.global_batch_size=20",
        "corpus": f"--training.dataset_path={larger.relative_to(ROOT)}",
    }
    base = f"{dtype_flag} --training.seq_len=256 --training.shuffle --training.steps=6"
    rows = []
    for name, change in cases.items():
        pairs = [(meshtrain("debug", base), meshtrain("debug", f"{base} {change}")) for _ in range(rounds)]
        one, ten = (best(list(runs)) for runs in zip(*pairs, strict=True))
        work = ten.fastest["tflops"] * ten.fastest_seconds / (one.fastest["tflops"] * one.fastest_seconds)
        ratios = (work, ten.fastest_seconds / one.fastest_seconds, ten.memory_gib / one.memory_gib)
        rows.append([f"The {name}", *(f"{ratio:.2f}" for ratio in ratios)])
    larger.unlink()
    print_table(["Ten times", "Work", "Time", "Peak memory"], rows)


def layouts(dtype_flag: str, rounds: int) -> None:
    """Two ranks over one, on the same cores."""
    eight = "--training.global_batch_size=8 --training.local_batch_size=8"
    cases = {
        "`fsdp=2`": ("", "--training.local_batch_size=2"),
        "`tp=2`": ("", "--parallelism.tensor_parallel_degree=2"),
        "`pp=2`, 8 micro-batches of one": (eight, "--parallelism.pipeline_parallel_degree=2"),
    }
    rows = []
    for name, (batch, split) in cases.items():
        flags = f"{dtype_flag} {batch}"
        pairs = [(meshtrain("small", flags), meshtrain("small", f"{flags} --nproc 2 {split}")) for _ in range(rounds)]
        one, two = (best(list(runs)).fastest_seconds for runs in zip(*pairs, strict=True))
        rows.append([name, f"{one / two:.2f}"])
    print_table(["`small` on", "Throughput over one rank's"], rows)


def bitwise(dtype_flag: str, rounds: int) -> None:
    """`training.bitwise` over the normal mode."""
    cases = [("small", 1, ""), ("wide", 1, ""), ("small", 2, "--training.local_batch_size=2")]
    cases.append(("small", 2, "--parallelism.tensor_parallel_degree=2"))
    rows = []
    for workload, ranks, split in cases:
        flags = f"{dtype_flag} --training.steps=5 {split}"
        launch = f"{flags} --nproc {ranks}" if ranks > 1 else flags
        pairs = [
            (meshtrain(workload, launch), meshtrain(workload, f"{launch} --training.bitwise")) for _ in range(rounds)
        ]
        normal, exact = (best(list(runs)) for runs in zip(*pairs, strict=True))
        command = [str(PROGRAM), "plan", f"bench/workloads/{workload}.toml", f"--world-size={ranks}", "--device=cpu"]
        plan = json.loads(execute([*command, "--json", "--training.bitwise", *flags.split()]))
        ratios = (
            normal.fastest_seconds / exact.fastest_seconds,
            exact.memory_gib / normal.memory_gib,
            plan["memory_gib"] / exact.memory_gib,
        )
        layout = ",".join(f"{axis}={degree}" for axis, degree in plan["layout"].items() if degree > 1)
        rows.append([f"`{workload}`", f"`{layout}`" if layout else "1 rank", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Workload", "Layout", "Speed", "Peak memory", "`plan`'s memory over the measured"], rows)


def memory(dtype_flag: str, _rounds: int) -> None:
    """What sharding saves, and whether a steady step touches new pages."""
    empty = usage_of("--version").peak_kib / 2**20
    flags = f"{dtype_flag} --model.n_layers=32 --model.vocab_size=2048 --training.seq_len=128 --training.steps=3"
    flags += " --training.global_batch_size=8 --training.local_batch_size=1"
    above = {ranks: meshtrain("small", f"{flags} --nproc {ranks}").memory_gib - empty for ranks in (1, 2, 4, 8)}
    rows = [[f"`fsdp={ranks}`", f"{gib:.2f} GiB", f"{gib / above[1]:.0%}"] for ranks, gib in above.items()]
    print_table(["Layout", f"A rank, above an empty process ({empty:.2f} GiB)", "Of one rank's"], rows)
    command = (
        "train",
        "bench/workloads/small.toml",
        f"--job.dump_folder={SCRATCH}",
        dtype_flag,
        "--checkpoint.no_enable",
    )
    short, long = (usage_of(*command, f"--training.steps={steps}").page_faults for steps in (4, 14))
    print(f"Page faults of `small`: {short:,} in a run of 4 steps, {long:,} in one of 14.\n")


def planner(dtype_flag: str, _rounds: int) -> None:
    """What `plan` estimates, over what a run measures."""
    fsdp, tp, pp = (
        "--training.local_batch_size=4",
        "--parallelism.tensor_parallel_degree=2",
        "--parallelism.pipeline_parallel_degree=2",
    )
    cases = {
        "1 rank": (1, "--training.local_batch_size=8"),
        "`fsdp=2`": (2, fsdp),
        "`fsdp=2,tp=2`": (4, f"{fsdp} {tp}"),
        "`pp=2,fsdp=2,tp=2`": (8, f"{fsdp} {tp} {pp}"),
    }
    rows = []
    for workload, (name, (ranks, split)) in product(("debug", "small"), cases.items()):
        flags = f"{dtype_flag} --training.global_batch_size=8 --training.steps=3 {split}"
        command = [
            str(PROGRAM),
            "plan",
            f"bench/workloads/{workload}.toml",
            f"--world-size={ranks}",
            "--device=cpu",
            "--json",
        ]
        plan = json.loads(execute([*command, *flags.split()]))
        run = meshtrain(workload, f"{flags} --nproc {ranks}")
        same_bytes = all(run.rows[-1].get(f"bytes_sent/{axis}", 0) == sent for axis, sent in plan["bytes_sent"].items())
        memories = [
            f"{plan['memory_gib']:.2f} GiB",
            f"{run.memory_gib:.2f} GiB",
            f"{plan['memory_gib'] / run.memory_gib:.2f}",
        ]
        seconds = f"{plan['estimated_step_seconds'] / run.fastest_seconds:.2f}"
        rows.append([f"`{workload}`", name, *memories, "equal" if same_bytes else "differ", seconds])
    print_table(["Workload", "Layout", "Estimated memory", "Measured", "Ratio", "Bytes sent", "Step time, ratio"], rows)


def plain_transfers(size: int) -> tuple[float, float, float]:
    """The seconds of a synced write, a read from the page cache and a copy, all of touched memory."""
    source = np.frombuffer(np.random.default_rng(0).bytes(size), dtype=np.uint8)
    target = source.copy()
    path = SCRATCH / "plain"

    def write() -> None:
        with path.open("wb") as file:
            file.write(source.data)
            file.flush()
            os.fsync(file.fileno())

    def read() -> None:
        with path.open("rb") as file:
            file.readinto(target.data)

    seconds = seconds_of(write), seconds_of(read), seconds_of(lambda: np.copyto(target, source))
    path.unlink()
    return seconds


def logged_seconds(run: Run, pattern: str) -> float:
    return min(float(seconds) for seconds in re.findall(pattern + r" ([\d.]+) s$", run.output, re.MULTILINE))


def checkpoints(dtype_flag: str, rounds: int) -> None:
    """Saving and loading `wide`, beside moving as many bytes plainly."""
    # The length of a sample changes nothing that is saved.
    flags = f"{dtype_flag} --training.seq_len=16 --checkpoint.enable --checkpoint.interval=1"
    flags += " --checkpoint.keep_latest_k=1"
    ours, plain = [], []
    # A virtual machine's disk and fresh memory swing fourfold, so each side's best of several counts.
    for _ in range(2 * rounds):
        saving = meshtrain("wide", f"{flags} --training.steps=3")
        size = sum(path.stat().st_size for path in (SCRATCH / "checkpoint/step-3").iterdir())
        resumed = meshtrain("wide", f"{flags} --training.steps=5 --checkpoint.async_mode=async", fresh=False)
        loading, pause = logged_seconds(resumed, "^resumed .* in"), logged_seconds(resumed, "paused for")
        ours.append((logged_seconds(saving, "^saved .* in"), loading, pause))
        plain += [plain_transfers(size) for _ in range(3)]
    names = ("Save, beside a synced write", "Load, beside a read", "An async save's pause, beside a `memcpy`")
    fastest = zip(names, np.min(ours, axis=0), np.min(plain, axis=0), strict=True)
    rows = [[name, f"{own:.2f} s", f"{other:.2f} s", f"{own / other:.2f}"] for name, own, other in fastest]
    print_table([f"`wide`, {size / 2**30:.2f} GiB", "meshtrain", "Plain", "Ratio"], rows)


def main() -> None:
    sections = {
        section.__name__: section
        for section in (
            *(speed, shapes, gemm, layouts, collectives, growth, memory, planner, checkpoints),
            *(accounting, muon, bitwise, choices, experts, experts_memory, tokenizing, search),
            *(gemma, hybrid, hybrid_lengths),
        )
    }
    cpu = Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16" if "_bf16" in cpu else "float32")
    parser.add_argument("--rounds", type=int, default=2, help="how often the runs alternate")
    options = parser.parse_args()
    make_tokens()
    name = re.findall(r"model name\s*: (.*)", cpu)[0]
    print(f"{name}, {len(os.sched_getaffinity(0))} cores, {options.dtype}\n")
    for section in options.only:
        print(f"{sections[section].__doc__}\n", flush=True)
        sections[section](f"--training.mixed_precision_param={options.dtype}", options.rounds)
    shutil.rmtree(SCRATCH, ignore_errors=True)


if __name__ == "__main__":
    main()
