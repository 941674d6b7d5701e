"""Tokenizing beside Hugging Face's library, and how soon a run starts on a huge file."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from harness import ROOT, SCRATCH, meshtrain, print_table, seconds_of, usage_of
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MEGABYTE = 10**6


def documents_of(size: int) -> list[str]:
    """Lines of Python's standard library, code and prose, in runs drawn at random."""
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    lines = "".join(path.read_text(errors="replace") for path in sources).splitlines(keepends=True)
    draw = np.random.default_rng(0)
    documents: list[str] = []
    while size > 0:
        first = draw.integers(len(lines))
        documents.append("".join(lines[first : first + draw.integers(10, 200)]))
        size -= len(documents[-1].encode())
    return documents


def tokenizing(_dtype_flag: str, rounds: int) -> None:
    """Tokenizing with GPT-2's tokenizer, and the start of a run on 10^11 tokens."""
    shutil.rmtree(SCRATCH, ignore_errors=True)
    SCRATCH.mkdir(parents=True)
    path = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    theirs = Tokenizer.from_file(path)
    documents = documents_of(100 * MEGABYTE)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents)
    source = SCRATCH / "documents.jsonl"
    source.write_text(lines)
    command = ("tokenize", str(source), "--output", str(SCRATCH / "tokens.bin"), "--tokenizer", path)

    def encode_in_batches() -> None:
        for first in range(0, len(documents), 1000):
            theirs.encode_batch_fast(documents[first : first + 1000])

    pairs = [(seconds_of(lambda: usage_of(*command)), seconds_of(encode_in_batches)) for _ in range(rounds)]
    own, other = np.min(pairs, axis=0)
    row = ["100 MB", f"{100 / own:.1f} MB/s", f"{100 / other:.1f} MB/s", f"{other / own:.1f}"]
    print_table(["Text", "meshtrain", "`tokenizers`", "Ratio"], [row])

    small = usage_of(*command).peak_kib / 1024
    with source.open("a") as file:
        file.writelines([lines] * 9)
    large = usage_of(*command).peak_kib / 1024
    print(f"Peak memory: {small:.0f} MiB at 100 MB and {large:.0f} MiB at 1 GB, a ratio of {large / small:.2f}.")

    sparse = SCRATCH / "sparse.bin"
    with sparse.open("wb") as huge:
        huge.truncate(2 * 10**11)
    flags = "--training.steps=1 --training.seq_len=64 --training.shuffle --training.token_dtype=uint16"
    seconds = seconds_of(
        lambda: meshtrain("debug", f"{flags} --training.dataset_path={sparse.relative_to(ROOT)}", fresh=False)
    )
    print(f"A run of one step on a sparse file of 10^11 tokens takes {seconds:.2f} s.\n")
