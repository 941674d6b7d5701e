"""What the accounting of a step's time costs, and whether it finds the bubble that the schedule has."""

import json

from harness import PROGRAM, ROOT, execute, meshtrain, print_table

WORKLOAD = "bench/workloads/debug.toml"
PIPELINE = "--parallelism.pipeline_parallel_degree=2"


def cost_rows(dtype_flag: str, rounds: int) -> list[list[str]]:
    layouts = {
        "fsdp=2": "--training.local_batch_size=1",
        "tp=2": "--parallelism.tensor_parallel_degree=2",
        "pp=2": PIPELINE,
    }
    rows = []
    for layout, split in layouts.items():
        flags = f"{dtype_flag} {split} --job.device=cpu"
        fastest = meshtrain("debug", f"{flags} --nproc 2 --training.steps=3").fastest
        step = fastest["step_seconds"]
        command = [str(ROOT / "build/bench/accounting"), WORKLOAD, *flags.split()]
        costs = [json.loads(execute(command).splitlines()[-1]) for _ in range(rounds)]
        each, line = (min(cost[name] for cost in costs) for name in ("step", "line"))
        times = [f"{each * 1e6:.0f} µs", f"{line * 1e6:.0f} µs", f"{step:.2f} s"]
        shares = [f"{(each + line) / step:.3%}", f"{fastest['seconds/other'] / step:.2%}"]
        rows.append([f"`{layout}`", str(costs[0]["charges"]), *times, *shares])
    return rows


def bubble_rows(dtype_flag: str, rounds: int) -> list[list[str]]:
    rows = []
    for schedule, micro_batches in (("1F1B", 1), ("1F1B", 4), ("1F1B", 8), ("GPipe", 4)):
        flags = f"{dtype_flag} {PIPELINE} --parallelism.pipeline_parallel_schedule={schedule} --training.seq_len=512"
        flags += f" --training.local_batch_size={micro_batches} --training.global_batch_size={micro_batches}"
        plan = execute([str(PROGRAM), "plan", WORKLOAD, "--world-size=2", "--device=cpu", "--json", *flags.split()])
        scheduled = json.loads(plan)["pipeline_bubble"]
        # A core that slows down for a while makes the stages unequal, which the fastest step has least of.
        step = meshtrain("debug", f"{flags} --nproc 2 --training.steps={2 + 10 * rounds}").fastest
        bubble, transfers = (step[f"seconds/{part}"] / step["step_seconds"] for part in ("bubble", "pp"))
        shares = [f"{scheduled:.3f}", f"{bubble:.3f}", f"{bubble - scheduled:+.3f}", f"{transfers:.3f}"]
        rows.append([schedule, str(micro_batches), *shares])
    return rows


def accounting(dtype_flag: str, rounds: int) -> None:
    """The cost of accounting for the time of `debug` on two ranks, and the bubble that it measures."""
    heading = ["Layout", "Charges", "In each step", "For a line", "Step", "Cost, with a line for each step", "`other`"]
    print_table(heading, cost_rows(dtype_flag, rounds))
    heading = ["Schedule", "Micro-batches", "Scheduled bubble", "Measured", "Difference", "Transfers"]
    print_table(heading, bubble_rows(dtype_flag, rounds))
