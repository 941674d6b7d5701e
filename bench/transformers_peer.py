#!/usr/bin/env python3
"""Times a training step of an exported model in `transformers`, and prints the fastest in seconds.

transformers_peer.py EXPORT WORKLOAD.toml DTYPE EXPERTS_IMPLEMENTATION [--compile]
"""

import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from harness import seconds_of
from transformers import AutoModelForCausalLM

STEPS = 4


def fastest_step(folder: str, workload: Path, dtype: str, implementation: str, compiles: bool) -> float:
    training = tomllib.loads(workload.read_text())["training"]
    # Its fastest way to bfloat16 is to have the weights in it, which spares it our float32 copy.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation=implementation)
    model.train()
    if compiles:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    shape = (STEPS, training["global_batch_size"], training["seq_len"])
    tokens = np.fromfile(training["dataset_path"], dtype="<u2", count=int(np.prod(shape)))
    batches = iter(torch.from_numpy(tokens.astype(np.int64)).view(shape))

    def step() -> None:
        batch = next(batches)
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return min(seconds_of(step) for _ in range(STEPS))


if __name__ == "__main__":
    print(fastest_step(sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4], "--compile" in sys.argv))
