"""A model with Gated DeltaNet layers beside `transformers`, and those layers at two lengths."""

import shutil

from experts import EXPORT, peer_seconds
from harness import PROGRAM, SCRATCH, best, execute, meshtrain, print_table

# The feed-forward, the embedding and the head shrink to a few percent of the work.
ONLY_DELTA_NET = "--model.linear_pattern=L --model.ffn_hidden_dim=16 --model.vocab_size=1000 --training.steps=4"


def hybrid(dtype_flag: str, rounds: int) -> None:
    """Three Gated DeltaNet layers and one of attention, beside `transformers`."""
    meshtrain("hybrid", f"{dtype_flag} --training.steps=1 --checkpoint.enable")
    execute([str(PROGRAM), "export", str(SCRATCH), str(EXPORT), "--force"])
    ours: list[float] = []
    theirs: dict[str, list[float]] = {"eager": [], "eager --compile": []}
    modes = list(theirs)
    for _ in range(rounds):
        ours.append(meshtrain("hybrid", dtype_flag).fastest_seconds)
        for mode in modes:
            theirs[mode].append(peer_seconds("hybrid", dtype_flag.partition("=")[2], mode))
        # The later rounds repeat the fastest mode of the first.
        modes = [min(modes, key=lambda mode: theirs[mode][0])]
    shutil.rmtree(EXPORT)
    rows = [["meshtrain", f"{min(ours):.2f} s", ""]]
    for name, times in zip(("`transformers`", "`transformers`, compiled"), theirs.values(), strict=True):
        rows.append([name, f"{min(times):.2f} s", f"{min(times) / min(ours):.2f}"])
    print_table(["`hybrid`", "Step", "Our speedup"], rows)


def hybrid_lengths(dtype_flag: str, rounds: int) -> None:
    """What a token costs in four Gated DeltaNet layers, in short samples and in a long one."""

    def flags(samples: int, length: int) -> str:
        # In a second pass all gradients are live. In the first, they would hide a short sample's activations.
        batch = f"--training.local_batch_size={samples} --training.global_batch_size={2 * samples}"
        return f"{dtype_flag} {ONLY_DELTA_NET} {batch} --training.seq_len={length}"

    # A step of few tokens shows what the process, the weights and the optimizer hold.
    fixed_gib = meshtrain("hybrid", flags(1, 16)).memory_gib
    shapes = [(1, 1024), (8, 1024), (1, 8192)]
    runs = [[meshtrain("hybrid", flags(*shape)) for shape in shapes] for _ in range(rounds)]
    rows = []
    for (samples, length), tries in zip(shapes, zip(*runs, strict=True), strict=True):
        run, tokens = best(list(tries)), samples * length
        kib = (run.memory_gib - fixed_gib) * 2**20 / tokens
        rows.append([f"{samples} x {length:,}", f"{run.fastest_seconds / (2 * tokens) * 1e6:.0f} µs", f"{kib:.0f} KiB"])
    print_table(["Tokens per pass", "Time per token", "Memory per token"], rows)
