"""What a family's options cost, beside a Llama."""

from harness import best, meshtrain, print_table


def gemma(dtype_flag: str, rounds: int) -> None:
    """A Gemma 3 beside a tied Llama of its sizes. Its window spans the samples, so both do the same GEMMs."""
    flags = f"{dtype_flag} --model.tie_embeddings --training.steps=4"
    ours = f"{flags} --model.name=gemma3_text"
    cases = {"`llama3`": flags, "`gemma3_text`": ours, "`gemma3_text`, soft cap": f"{ours} --model.logit_soft_cap=30"}
    runs = [[meshtrain("small", case) for case in cases.values()] for _ in range(rounds)]
    fastest = [best(list(of_case)) for of_case in zip(*runs, strict=True)]
    llama = fastest[0].fastest_seconds
    rows = [
        [name, f"{run.fastest_seconds:.2f} s", f"{llama / run.fastest_seconds:.2f}", f"{run.memory_gib:.2f} GiB"]
        for name, run in zip(cases, fastest, strict=True)
    ]
    print_table(["`small` as", "Step", "Speed over the Llama's", "Peak memory"], rows)
