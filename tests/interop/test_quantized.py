"""Quantized folders, against the dequantization of `transformers`."""

import json

import pytest
import torch
from safetensors.torch import save_file
from test_families import CASES, MULTIMODAL, SIZES, drawn_model, load, their_step
from test_transformers import IMPORT, tensors
from transformers import AutoModelForImageTextToText
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# No rank's part of a weight begins at the edge of a block.
MESH = "--nproc 6 --parallelism.tensor_parallel_degree=3 --parallelism.expert_parallel_degree=2"
STILL = "--training.steps=1 --optimizer.lr=0 --moe.bias_update_rate=0"
COMMAND = f"train config.toml --training.dataset_path=tokens.bin {IMPORT} source".split()
BLOCK = [8, 5]


def store(workspace, model, weights, quantization):
    source = workspace.folder / "source"
    model.config.save_pretrained(source)
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization}
    (source / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone().contiguous() for name, tensor in weights.items()}, source / "model.safetensors")


def assert_trains_and_exports(workspace, expected, flags=MESH):
    """The weights of the export must have the bits of `expected`."""
    (row,) = workspace.train(f"{flags} {STILL} {IMPORT} source")
    workspace.run("export", "run", "exported")
    exported = workspace.folder / "exported"
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    model = load(exported)
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
    assert row["loss"] == pytest.approx(their_step(model, workspace.tokens, 1)["loss"], abs=1e-5)


def in_fp8(weights, block):
    """Returns the tensors with each projection in FP8, and what those stand for."""
    stored, plain = dict(weights), dict(weights)
    for name, weight in weights.items():
        if "proj" not in name or weight.dim() not in (2, 3):
            continue
        height, width = block or weight.shape[-2:]
        grid = [*weight.shape[:-2], -(-weight.shape[-2] // height), -(-weight.shape[-1] // width)]
        factors = 0.01 + 0.1 * torch.rand(grid)
        spread = factors.repeat_interleave(height, -2).repeat_interleave(width, -1)
        spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name + "_scale_inv"] = factors if block or weight.dim() == 3 else factors.reshape(())
        plain[name] = stored[name].float() * spread
    return stored, plain


@pytest.mark.parametrize(("stacks_experts", "block"), [(False, BLOCK), (True, BLOCK), (False, None), (True, None)])
def test_fp8_is_dequantized(workspace, stacks_experts, block):
    model = drawn_model(SIZES | CASES["kimi_k2"].settings)
    model.save_pretrained(workspace.folder / "plain")
    weights = model.state_dict() if stacks_experts else tensors(workspace.folder / "plain")
    stored, plain = in_fp8(weights, block)
    stored["model.layers.0.mlp.up_proj.activation_scale"] = torch.tensor(0.5)
    store(workspace, model, stored, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
    save_file({name: tensor.clone() for name, tensor in plain.items()}, workspace.folder / "plain/model.safetensors")
    assert_trains_and_exports(workspace, load(workspace.folder / "plain").state_dict(), MESH if block else "")


def test_the_untrained_tensors_of_a_multimodal_folder_are_dequantized_too(workspace):
    model = drawn_model(MULTIMODAL["qwen3_5"], AutoModelForImageTextToText)
    name = "mtp.layers.0.self_attn.q_proj.weight"
    stored, plain = in_fp8(model.state_dict() | {name: torch.randn(12, 42)}, BLOCK)
    store(workspace, model, stored, {"quant_method": "fp8", "weight_block_size": BLOCK})
    workspace.train(f"{STILL} {IMPORT} source")
    workspace.run("export", "run", "exported", "--dtype=bfloat16")
    exported = tensors(workspace.folder / "exported")
    assert exported.keys() == plain.keys()
    torch.testing.assert_close(exported[name], plain[name].bfloat16(), atol=0, rtol=0)
    decay = "model.language_model.layers.0.linear_attn.A_log"
    torch.testing.assert_close(exported[decay], plain[decay], atol=0, rtol=0)


def test_fp8_gives_the_weights_that_transformers_decodes(workspace):
    """It takes only whole blocks. The folder has the type that Kimi K2 is published with."""
    widths = dict(hidden_size=40, intermediate_size=20, moe_intermediate_size=20, q_lora_rank=8, kv_lora_rank=12)
    model = drawn_model(SIZES | CASES["kimi_k2"].settings | widths)
    stored, _ = in_fp8(model.state_dict(), [2, 4])
    store(workspace, model, stored, {"quant_method": "fp8", "weight_block_size": [2, 4]})
    config = workspace.folder / "source/config.json"
    config.write_text(config.read_text().replace('"deepseek_v3"', '"kimi_k2"'))
    decode = Fp8Dequantize(None)._dequantize_one
    expected = {
        name: decode(stored[name], stored[name + "_scale_inv"]) if name + "_scale_inv" in stored else stored[name]
        for name in model.state_dict()
    }
    assert_trains_and_exports(workspace, expected, "")
    workspace.train(f"--model.name=kimi_k2 {STILL} {IMPORT} exported", name="again")


def in_mxfp4():
    """Returns a gpt-oss, and its tensors with drawn MXFP4 in the place of the experts' weights."""
    model = drawn_model(SIZES | CASES["gpt_oss"].settings | dict(hidden_size=64, intermediate_size=96))
    stored = model.state_dict()
    for name in [name for name in stored if "experts" in name and name.endswith("proj")]:
        weight = stored.pop(name)
        groups = (weight.shape[0], weight.shape[2], weight.shape[1] // 32)
        stored[name + "_blocks"] = torch.randint(0, 256, (*groups, 16), dtype=torch.uint8)
        stored[name + "_scales"] = torch.randint(119, 124, groups, dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(stored[name + "_blocks"], stored[name + "_scales"]))
    return model, stored


@pytest.mark.parametrize("mesh", ["--checkpoint.initial_load_in_hf_quantized", MESH])
def test_mxfp4_is_dequantized(workspace, mesh):
    model, stored = in_mxfp4()
    store(workspace, model, stored, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    assert_trains_and_exports(workspace, model.state_dict(), mesh)


def test_quantized_tensors_that_do_not_fit_are_refused_by_name(workspace):
    def assert_refused(model, weights, quantization, *parts):
        store(workspace, model, {name: tensor for name, tensor in weights.items() if tensor is not None}, quantization)
        message = workspace.refusal(*COMMAND)
        assert all(part in message for part in parts), message

    model, stored = in_mxfp4()
    mxfp4, name = {"quant_method": "mxfp4"}, "model.layers.1.mlp.experts.down_proj"
    assert_refused(model, stored | {name + "_scales": None}, mxfp4, name + "_scales")
    assert_refused(model, stored | {name + "_scales": stored[name + "_scales"].float()}, mxfp4, "F32", "U8")
    assert_refused(model, stored | {name + "_blocks": stored[name + "_blocks"][:, 1:]}, mxfp4, name + "_blocks")
    assert_refused(model, stored | {name: model.state_dict()[name]}, mxfp4, "both", name)
    assert_refused(model, stored, {"quant_method": "awq"}, "quantization_config", "awq")

    model = drawn_model(SIZES | CASES["glm4_moe"].settings)
    stored, plain = in_fp8(model.state_dict(), BLOCK)
    fp8, name = {"quant_method": "fp8", "weight_block_size": BLOCK}, "model.layers.0.mlp.up_proj.weight"
    assert_refused(model, stored | {name + "_scale_inv": None}, fp8, name + "_scale_inv")
    assert_refused(model, stored | {name: plain[name]}, fp8, name + "_scale_inv", "bfloat16")
    assert_refused(model, stored, fp8 | {"weight_block_size": [4, 4]}, "weight_block_size", "_scale_inv")
    assert_refused(model, stored, fp8 | {"weight_block_size": [0, 4]}, "weight_block_size")
