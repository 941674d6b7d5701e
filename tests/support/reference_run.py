"""The run of torchtitan's that is kept beside the checkout."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "../shared/reference/tiny"


def reference_config():
    """Its paths start at ROOT."""
    if not REFERENCE.exists():
        assert "CI" not in os.environ, "CI must have ../shared"
        pytest.skip("this test needs the reference run in ../shared")
    return REFERENCE / "config.toml"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_run(ours, theirs, tolerance=1e-4):
    ours, theirs = ([row for row in rows if row["step"] > 0] for rows in (ours, theirs))  # step 0 only validates
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], abs=tolerance)
    assert [row["grad_norm"] for row in ours] == pytest.approx([row["grad_norm"] for row in theirs], rel=tolerance)


def assert_reference_run(folder, shard_degree):
    assert_same_run(read_lines(folder / "metrics.jsonl"), read_lines(REFERENCE / "losses.jsonl"))
    assert f"data_parallel_shard_degree = {shard_degree}\n" in (folder / "config.toml").read_text()
