"""A mixture of experts beside a dense model, beside `transformers`, on two ranks, and over many steps."""

import shutil
import sys

from harness import PEER_ALLOCATOR, PROGRAM, ROOT, SCRATCH, execute, meshtrain, print_table

EXPORT = ROOT / "outputs/bench-export"
TWO_RANKS = "--nproc 2 --parallelism.expert_parallel_degree=2"
# Its batched_mm copies an expert's weights for every token, which no memory holds at these sizes.
PEER_MODES = ("eager", "grouped_mm", "grouped_mm --compile")


def peer_seconds(workload: str, dtype: str, mode: str) -> float:
    command = [sys.executable, "bench/transformers_peer.py", str(EXPORT), f"bench/workloads/{workload}.toml", dtype]
    return float(execute([*command, *mode.split()], PEER_ALLOCATOR).splitlines()[-1])


def experts(dtype_flag: str, rounds: int) -> None:
    """32 experts with 4 active, beside a dense model with as many active parameters and beside `transformers`."""
    meshtrain("experts", f"{dtype_flag} --training.steps=1 --checkpoint.enable")
    execute([str(PROGRAM), "export", str(SCRATCH), str(EXPORT), "--force"])
    ours = {"1 rank": "", "Dense": "--model.num_experts=0", "`ep=2`": f"{TWO_RANKS} --training.local_batch_size=4"}
    seconds: dict[str, list[float]] = {}
    modes = list(PEER_MODES)
    for _ in range(rounds):
        for name, flags in ours.items():
            seconds.setdefault(name, []).append(meshtrain("experts", f"{dtype_flag} {flags}").fastest_seconds)
        for mode in modes:
            theirs = peer_seconds("experts", dtype_flag.partition("=")[2], mode)
            seconds.setdefault(f"`transformers`, {mode}", []).append(theirs)
        # The later rounds repeat the fastest mode of the first.
        modes = [min(modes, key=lambda mode: seconds[f"`transformers`, {mode}"][0])]
    shutil.rmtree(EXPORT)
    own = min(seconds["1 rank"])
    rows = [[name, f"{min(times):.2f} s", f"{own / min(times):.2f}"] for name, times in seconds.items()]
    print_table(["Run", "Step", "Throughput over one rank's"], rows)


def experts_memory(dtype_flag: str, _rounds: int) -> None:
    """Whether memory creeps as the experts' shapes change. The model is narrower, so that 500 steps take minutes."""
    flags = f"{dtype_flag} --model.dim=128 --model.moe_inter_dim=96 --training.seq_len=256 --training.steps=500"
    rows = []
    for name, split in {"1 rank": "", "`ep=2`": f"{TWO_RANKS} --training.local_batch_size=4"}.items():
        run = meshtrain("experts", f"{flags} --training.shuffle --optimizer.lr=8e-4 {split}")
        early, late = (run.rows[step - 1]["memory_gib"] for step in (50, 500))
        rows.append([name, f"{early:.3f} GiB", f"{late:.3f} GiB", f"{late / early - 1:.1%}"])
    print_table(["Layout", "Peak at step 50", "At step 500", "Growth"], rows)
