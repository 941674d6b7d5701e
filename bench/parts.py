"""The GEMM and the collectives on their own, timed by bench/microbench.cpp."""

import json
from itertools import product
from typing import Any

from harness import ROOT, execute, print_table


def microbench(*arguments: str) -> list[dict[str, Any]]:
    output = execute([str(ROOT / "build/bench/microbench"), *arguments])
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def gemm(dtype_flag: str, rounds: int) -> None:
    """A linear layer's three GEMMs, beside those of LibTorch."""
    rows = []
    for shape in ("4096,256,768", "2048,512,3072", "2048,2048,8192", "2000,576,1537", "1,2048,8192"):
        runs = [microbench("gemm", dtype_flag.partition("=")[2], shape) for _ in range(rounds)]
        cells = []
        for tries in zip(*runs, strict=True):
            ours, theirs = (max(one[side] for one in tries) for side in ("ours", "libtorch"))
            cells.append(f"{ours / 1e9:.0f} ({ours / theirs:.2f})")
        rows.append([shape.replace(",", ", "), *cells])
    print_table(["Tokens, inputs, outputs", "Forward", "Input gradient", "Weight gradient"], rows)


def collectives(_dtype_flag: str, rounds: int) -> None:
    """Two ranks through shared memory, beside Gloo and a memcpy of the whole tensor."""
    pairs = [(microbench("collectives", "shared"), microbench("collectives", "gloo")) for _ in range(rounds)]
    rows = []
    for (index, size), name in product(enumerate(("4 KiB", "32 MiB")), ("all-gather", "reduce-scatter")):
        ours, gloo = (min(pair[side][index][name] for pair in pairs) for side in (0, 1))
        copy = min(pair[0][index]["memcpy"] for pair in pairs)
        over_copy = f"{ours / copy:.2f}" if size == "32 MiB" else ""
        rows.append([f"{size}, {name}", f"{ours * 1e6:,.1f} µs", f"{ours / gloo:.2f}", over_copy])
    print_table(["Collective", "Time", "Over Gloo's", "Over a `memcpy`"], rows)
