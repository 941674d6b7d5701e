import json

import h5py
import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_h5py_reads_whole_tensors_from_a_moved_checkpoint(workspace, sizes):
    workspace.train(f"{sizes} --nproc 6 --parallelism.tensor_parallel_degree=3")
    workspace.run("export", "run", "exported")
    exported = load_file(workspace.folder / "exported/model.safetensors")
    moved = (workspace.folder / "run/checkpoint/step-3").rename(workspace.folder / "moved")
    with h5py.File(moved / "index.h5") as index:
        assert (index.attrs["format_version"], index.attrs["step"]) == (1, 3)
        assert len(index["model"]) == len(exported)
        for ours, theirs in {
            "tok_embeddings": "model.embed_tokens",
            "layers.1.attention.wv": "model.layers.1.self_attn.v_proj",
            "layers.1.feed_forward.w2": "model.layers.1.mlp.down_proj",
            "norm": "model.norm",
        }.items():
            np.testing.assert_array_equal(index[f"model/{ours}.weight"][:], exported[f"{theirs}.weight"])
        for name, weight in index["model"].items():
            assert index["optimizer/exp_avg_sq"][name].shape == weight.shape
            assert np.isfinite(weight[:]).all() and np.isfinite(index["optimizer/exp_avg"][name][:]).all()
    (moved / "shard-00002.h5").unlink()
    with h5py.File(moved / "index.h5") as index:
        assert np.isnan(index["model/output.weight"][:]).any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_h5py_reads_sixteen_bit_weights(workspace, sizes, dtype):
    workspace.train(f"{sizes} --nproc 2 --checkpoint.last_save_model_only --checkpoint.export_dtype={dtype}")
    workspace.run("export", "run", "exported")
    with h5py.File(workspace.folder / "run/checkpoint/step-3/index.h5") as index:
        np.testing.assert_array_equal(
            index["model/output.weight"].astype("float32")[:],
            load_file(workspace.folder / "exported/model.safetensors")["lm_head.weight"],
        )


def test_the_hashes_are_as_the_format_says(workspace, sizes):
    workspace.train(f"{sizes} --model.vocab_size=20011 --nproc 2")
    step = workspace.folder / "run/checkpoint/step-3"
    raw = (step / "index.h5").read_bytes()
    assert raw.startswith(f"meshtrain checkpoint format 1 xxh3 {xxhash.xxh3_64_hexdigest(raw[512:], 1)}\n".encode())
    with h5py.File(step / "index.h5") as index:
        piece = json.loads(index["manifest"][:].tobytes())["tensors"]["model/output.weight"]["pieces"][1]
    with h5py.File(step / piece["file"]) as shard:
        second_block = shard["model/output.weight"][piece["rows_per_block"] : 2 * piece["rows_per_block"]]
        assert shard["block_hashes"][piece["first_hash"] + 1] == xxhash.xxh3_64_intdigest(second_block.tobytes())


def test_tensorboard_reads_each_step_once_after_a_resume(workspace, sizes):
    flags = f"{sizes} --metrics.enable_tensorboard --checkpoint.interval=1"
    workspace.train(flags)
    rows = workspace.train(f"{flags} --checkpoint.load_step=1 --training.steps=5")
    events = EventAccumulator(str(workspace.folder / "run/tb")).Reload()
    for name in ("loss", "grad_norm", "mfu"):
        assert [(event.step, event.value) for event in events.Scalars(name)] == [
            (row["step"], np.float32(row[name])) for row in rows
        ]
