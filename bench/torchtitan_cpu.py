#!/usr/bin/env python3
"""Run torchtitan 0.2.2's own trainer on the CPU from a meshtrain config.

    torchtitan_cpu.py CONFIG.toml [--nproc N] [--section.key=value ...]

It takes the command line of `meshtrain train` and writes the same
<job.dump_folder>/metrics.jsonl, so one harness can drive both. Only three things
are replaced in torchtitan: its CUDA device calls, its data loader (a uint16 token
file, read in meshtrain's unshuffled order) and its list of model sizes.
"""

import json
import os
import resource
import subprocess
import sys
import time
import tomllib
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

MODEL_KEYS = ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "rope_theta", "norm_eps")


def parse(argv: list[str]) -> tuple[dict, int]:
    config = tomllib.loads(Path(argv[0]).read_text())
    nproc, words = 1, iter(argv[1:])
    for word in words:
        key, has_value, text = word.removeprefix("--").partition("=")
        text = text if has_value else next(words)
        if key == "nproc":
            nproc = int(text)
            continue
        try:
            value = tomllib.loads(f"v = {text}")["v"]
        except tomllib.TOMLDecodeError:
            value = text
        section, name = key.split(".")
        config.setdefault(section, {})[name] = value
    return config, nproc


def launch(nproc: int) -> int:
    threads = max(1, len(os.sched_getaffinity(0)) // nproc)
    env = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.call([*command, *sys.argv], env=env)


def use_cpu() -> None:
    # Imported at start-up but unused by a Llama run; they would need Triton and TensorBoard.
    unused = {"torchtitan.models.moe.kernels": "generate_permute_indices", "torch.utils.tensorboard": "SummaryWriter"}
    for module, name in unused.items():
        sys.modules[module] = types.ModuleType(module)
        setattr(sys.modules[module], name, None)
    import torch._utils

    with mock.patch.object(torch._utils, "_get_available_device_type", return_value="cpu"):
        import torchtitan.tools.utils as utils

    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def memory_stats(_device: object) -> dict:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {"active_bytes.all.peak": peak, "reserved_bytes.all.peak": peak}

    def ignore(*_args: object, **_kwargs: object) -> None:
        return None

    utils.get_peak_flops = lambda _name: 1e12
    utils.device_module = types.SimpleNamespace(
        get_device_name=lambda _device: "cpu",
        get_device_properties=lambda _device: types.SimpleNamespace(total_memory=total),
        current_device=lambda: 0,
        memory_stats=memory_stats,
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"), ignore),
    )
    import torchtitan.distributed.utils as dist_utils

    dist_utils.set_pg_timeouts = ignore


def train(config: dict) -> None:
    use_cpu()
    import numpy as np
    import torch
    import torchtitan.models.llama3 as llama3
    from torch.distributed.fsdp import FSDPModule
    from torchtitan.config import ConfigManager
    from torchtitan.models.llama3.model.args import RoPEScalingArgs
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.tools.logging import init_logger
    from torchtitan.train import Trainer

    model, training = config.pop("model"), config["training"]
    tokens = np.memmap(training.pop("dataset_path"), dtype="<u2", mode="r")
    if training.pop("shuffle", True):
        sys.exit("set training.shuffle = false: only that order is reproduced here")

    class Batches:
        def __init__(self, dp_world_size: int, dp_rank: int, job_config: Any, **_: object) -> None:
            self.size, self.length = job_config.training.local_batch_size, job_config.training.seq_len
            self.next, self.stride = dp_rank * self.size, dp_world_size * self.size

        def __iter__(self) -> Iterator[tuple[dict, torch.Tensor]]:
            while True:
                starts = [(self.next + row) * self.length for row in range(self.size)]
                self.next += self.stride
                rows = torch.from_numpy(np.stack([tokens[s : s + self.length + 1] for s in starts]).astype("int64"))
                yield {"input": rows[:, :-1].contiguous()}, rows[:, 1:].contiguous()

        def state_dict(self) -> dict:
            return {}

        def load_state_dict(self, _state: dict) -> None:
            pass

    sizes = {key: model[key] for key in MODEL_KEYS if key in model}
    # torchtitan rounds the feed-forward width up to `multiple_of`; this makes it exact.
    sizes |= {"multiple_of": model["ffn_hidden_dim"], "ffn_dim_multiplier": 0.1}
    sizes["rope_scaling_args"] = RoPEScalingArgs(scaling_factor=1.0)
    spec = llama3.get_train_spec()
    spec.model_args = {"given": llama3.TransformerModelArgs(**sizes)}
    spec.build_dataloader_fn, spec.build_tokenizer_fn = Batches, None
    register_train_spec("given", spec)

    folder = Path(config["job"]["dump_folder"])
    folder.mkdir(parents=True, exist_ok=True)
    config["model"] = {"name": "given", "flavor": "given", "hf_assets_path": str(folder)}
    config.setdefault("comm", {}).setdefault("train_timeout_seconds", 1800)
    job_file = folder / f"torchtitan-{os.environ['RANK']}.toml"
    job_file.write_text(
        "".join(
            f"[{section}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
            for section, table in config.items()
        )
    )
    init_logger()
    trainer = Trainer(ConfigManager().parse_args([f"--job.config_file={job_file}"]))

    for part in trainer.model_parts:
        for module in part.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # Gloo has no pre-multiplied sum

    job, world = trainer.job_config, int(os.environ["WORLD_SIZE"])
    step_tokens = job.training.global_batch_size * job.training.seq_len
    log, clock = trainer.metrics_processor.log, [time.perf_counter()]
    writes = torch.distributed.get_rank() == world - 1  # the last stage holds the loss
    if writes:
        (folder / "metrics.jsonl").write_text("")

    def record(step: int, loss: float, max_loss: float, grad_norm: float, extra_metrics: dict) -> None:
        seconds = time.perf_counter() - clock[0]
        log(step, loss, max_loss, grad_norm, extra_metrics=extra_metrics)
        row = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": extra_metrics["lr"]}
        row |= {"step_seconds": seconds, "wps": step_tokens / seconds / world}
        row["memory_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        if writes:
            with open(folder / "metrics.jsonl", "a") as file:
                print(json.dumps(row), file=file)
        clock[0] = time.perf_counter()

    trainer.metrics_processor.log = record
    trainer.train()
    trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parsed, ranks = parse(sys.argv[1:])
    if "RANK" not in os.environ:
        sys.exit(launch(ranks))
    try:
        train(parsed)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # torchtitan's checkpoint threads would keep a failed rank alive
