#!/usr/bin/env python3
"""The 1B flavor on one GPU, beside the same model in PyTorch under torch.compile."""

import argparse
import sys

from harness import PROGRAM, ROOT, Run, best, make_tokens, print_table, train

WORKLOAD = "gpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, as --section.key=value, go to both.")
    parser.add_argument("--rounds", type=int, default=2, help="how often the runs alternate")
    options, changes = parser.parse_known_args()
    make_tokens()
    flags = " ".join(changes)
    ours: list[Run] = []
    peer: list[Run] = []
    for _ in range(options.rounds):
        ours.append(train([str(PROGRAM), "train"], WORKLOAD, flags, {}, fresh=True))
        peer.append(train([sys.executable, str(ROOT / "bench/pytorch_peer.py")], WORKLOAD, flags, {}, fresh=True))
    print("\n".join(line for line in ours[0].output.splitlines() if line.startswith(("device:", "warning:"))), "\n")
    own, other = best(ours), best(peer)
    mfu_per_token = own.fastest["mfu"] / own.fastest["wps"]
    rows = [
        [name, f"{run.fastest['wps']:,.0f}", f"{run.fastest['wps'] * mfu_per_token:.1f}%", f"{run.memory_gib:.1f} GiB"]
        for name, run in (("meshtrain", own), ("PyTorch, compiled", other))
    ]
    print_table(["Trainer", "Tokens/s", "MFU", "Peak memory"], rows)
    print(f"Over the peer: {own.fastest['wps'] / other.fastest['wps']:.2f}. The targets are 1.2, and 55% MFU.")


if __name__ == "__main__":
    main()
