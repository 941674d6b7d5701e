#!/usr/bin/env python3
"""Copies a run's TensorBoard files to a new Weights & Biases run. It needs `pip install wandb tensorboard`."""

import argparse
import tomllib
from collections import defaultdict
from pathlib import Path

import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a dump folder")
    parser.add_argument("--project", default="meshtrain")
    options = parser.parse_args()
    config = tomllib.loads((options.run / "config.toml").read_text())
    if not config["metrics"]["enable_tensorboard"]:
        parser.error(f"{options.run} was trained without metrics.enable_tensorboard")
    events = EventAccumulator(str(options.run / config["metrics"]["save_tb_folder"]), size_guidance={"scalars": 0})
    rows: dict[int, dict[str, float]] = defaultdict(dict)
    for name in events.Reload().Tags()["scalars"]:
        for event in events.Scalars(name):
            rows[event.step][name] = event.value
    with wandb.init(project=options.project, name=options.run.resolve().name, config=config) as run:
        for step in sorted(rows):
            run.log(rows[step], step=step)


if __name__ == "__main__":
    main()
