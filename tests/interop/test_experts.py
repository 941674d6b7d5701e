"""Models with experts, against `transformers`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from test_transformers import IMPORT, first_loss, load, settings_of, tensors

SPARSE = "--nproc 6 --parallelism.tensor_parallel_degree=3 --parallelism.expert_parallel_degree=3"
LATENT = "--model.kv_lora_rank=11 --model.qk_nope_head_dim=6 --model.qk_rope_head_dim=8 --model.v_head_dim=5"
DEEPSEEK = f"--model.name=deepseek_v3 {LATENT} --moe.bias_update_rate=0.05"
GROUPED = "--model.n_kv_heads=2 --model.head_dim=16"


@pytest.mark.parametrize(
    "flags",
    [
        f"--model.name=mixtral {GROUPED} --model.sliding_window=7",
        f"--model.name=qwen3 {GROUPED} --model.num_experts=5 --model.moe_pattern=MD --model.route_norm=false",
        f"--model.name=qwen3 {GROUPED} --model.flavor=debugmodel_moe --model.sliding_window=9",
        "--model.name=deepseek_v3 --model.flavor=debugmodel --model.score_func=sigmoid",
        f"{DEEPSEEK} --model.q_lora_rank=9 --model.num_expert_groups=4 --model.num_limited_groups=2",
        f"{DEEPSEEK} --model.rope_type=yarn --model.rope_scaling=8 --model.rope_original_context=32",
        f"{DEEPSEEK} --model.v_head_dim=19 --model.attention_bias --model.n_dense_layers=1 --model.q_lora_rank=4",
    ],
)
def test_an_export_gives_our_loss_and_our_logits(workspace, flags):
    sizes = dict(dim=42, n_layers=3, n_heads=6, ffn_hidden_dim=53, moe_inter_dim=17, vocab_size=101, init_std=0.2)
    flags += "".join(f" --model.{key}={value}" for key, value in sizes.items())
    workspace.train(f"{flags} {SPARSE}")
    workspace.run("export", "run", "exported", "--max-shard-size=200KB")
    model = load(workspace.folder / "exported")
    ours = json.loads(workspace.run("eval", "run", "--data=tokens.bin", "--samples=4", "--json"))
    assert ours["loss"] == pytest.approx(first_loss(model, workspace.tokens), abs=1e-5)

    prompt = ",".join(map(str, workspace.tokens[:70]))
    ours = json.loads(
        workspace.run("generate", "run", f"--prompt-ids={prompt}", "--max-new-tokens=5", "--json", "--logits")
    )
    with torch.no_grad():
        theirs = model(torch.tensor([ours["ids"][:-1]])).logits[0]
    torch.testing.assert_close(torch.tensor(ours["logits"]), theirs, atol=1e-4, rtol=0)

    # The config that made it fits its export.
    rows = workspace.train(f"{flags} --training.steps=1 {IMPORT} exported", name="again")
    assert rows[0]["loss"] == pytest.approx(first_loss(model, workspace.tokens), abs=1e-5)


QWEN = dict(model_type="qwen3_moe", num_experts=7, moe_intermediate_size=17, num_experts_per_tok=3)
V3 = dict(model_type="deepseek_v3", n_routed_experts=12, moe_intermediate_size=17, num_experts_per_tok=3)
V3 |= dict(num_key_value_heads=6, q_lora_rank=9, kv_lora_rank=11, n_group=4, topk_group=2, first_k_dense_replace=1)
V3 |= dict(qk_nope_head_dim=6, qk_rope_head_dim=8, v_head_dim=10)
YARN = {"rope_type": "yarn", "factor": 6.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
CONFIGS = {
    "mixtral": dict(model_type="mixtral", num_local_experts=5, sliding_window=6),
    "qwen": QWEN | dict(use_sliding_window=True, sliding_window=6, max_window_layers=2),
    "qwen with dense layers": QWEN | dict(decoder_sparse_step=2, mlp_only_layers=[3], norm_topk_prob=True),
    "v3": V3 | dict(rms_norm_eps=1e-2, n_shared_experts=2, rope_parameters=YARN),
    "v3 with halves": V3 | dict(rope_interleave=False, attention_bias=True, norm_topk_prob=False),
    "v3 with plain queries": V3 | dict(q_lora_rank=None, rope_interleave=False, n_group=1, topk_group=1),
    "v3 with two mscales": V3 | dict(rope_parameters=YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}),
    "v3 with one mscale": V3 | dict(rope_parameters=YARN | {"mscale_all_dim": 0.7}, n_shared_experts=0),
}


def drawn_model(settings):
    torch.manual_seed(0)
    sizes = dict(hidden_size=48, num_hidden_layers=4, num_attention_heads=6, num_key_value_heads=2, vocab_size=101)
    sizes |= dict(intermediate_size=29, max_position_embeddings=96)
    config = transformers.AutoConfig.for_model(**sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        torch.nn.init.normal_(tensor, mean=1 if "norm" in name else 0, std=0.2)
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_an_import_gives_their_loss_and_leaves_as_it_came(workspace, name):
    source = workspace.folder / "source"
    drawn_model(CONFIGS[name]).save_pretrained(source, max_shard_size="100KB")
    expected = first_loss(load(source), workspace.tokens)
    still = "--training.steps=1 --optimizer.lr=0 --moe.bias_update_rate=0"
    rows = workspace.train(f"{SPARSE} {still} {IMPORT} source")
    assert rows[0]["loss"] == pytest.approx(expected, abs=1e-5)
    workspace.run("export", "run", "exported")
    exported = workspace.folder / "exported"
    model = transformers.AutoModelForCausalLM.from_pretrained(exported, experts_implementation="eager")
    assert first_loss(model, workspace.tokens) == pytest.approx(expected, abs=1e-5)
    changed = {key for key, value in settings_of(exported).items() if value != settings_of(source).get(key)}
    assert changed <= {"rope_interleave", "num_nextn_predict_layers", "num_mtp_layers"}
    if CONFIGS[name].get("rope_interleave", True):
        stored = {name: tensor for name, tensor in tensors(source).items() if tensor.numel() > 0}
        torch.testing.assert_close(tensors(exported), stored, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["mixtral", "v3"])
def test_a_state_dict_with_stacked_experts_is_imported(workspace, name):
    model = drawn_model(CONFIGS[name])
    model.config.save_pretrained(workspace.folder / "source")
    save_file(model.state_dict(), workspace.folder / "source/model.safetensors")
    rows = workspace.train(f"{SPARSE} --training.steps=1 {IMPORT} source")
    assert rows[0]["loss"] == pytest.approx(first_loss(model, workspace.tokens), abs=1e-5)


def test_a_bfloat16_export_keeps_the_bits_of_the_balancing_bias(workspace):
    drawn_model(V3).save_pretrained(workspace.folder / "source")
    workspace.train(f"--training.steps=1 --moe.bias_update_rate=0 {IMPORT} source")
    workspace.run("export", "run", "exported", "--dtype=bfloat16")
    ours, theirs = (tensors(workspace.folder / name) for name in ("exported", "source"))
    for name, tensor in ours.items():
        assert torch.equal(tensor, theirs[name]) if name.endswith("bias") else tensor.dtype == torch.bfloat16


def test_a_mixtral_whose_context_is_extended_still_loads(workspace):
    drawn_model(CONFIGS["mixtral"]).save_pretrained(workspace.folder / "source")
    changes = "--model.rope_type=yarn --model.rope_scaling=2 --training.steps=1 --optimizer.lr=0"
    rows = workspace.train(f"{changes} {IMPORT} source")
    workspace.run("export", "run", "exported")
    assert rows[0]["loss"] == pytest.approx(first_loss(load(workspace.folder / "exported"), workspace.tokens), abs=1e-5)


def test_prediction_layers_are_left_out_and_fp8_without_factors_is_refused_by_name(workspace):
    source = workspace.folder / "source"
    drawn_model(V3).save_pretrained(source)
    weights = {name: tensor.clone() for name, tensor in tensors(source).items()}
    config = json.loads((source / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    command = f"train config.toml --training.dataset_path=tokens.bin --checkpoint.no_enable {IMPORT} source".split()

    def save(more_weights, more_config):
        save_file(weights | more_weights, source / "model.safetensors")
        (source / "config.json").write_text(json.dumps(config | more_config))

    save({"model.layers.4.eh_proj.weight": torch.ones(48, 96)}, {})
    assert "multi-token prediction" in workspace.finish(0, command).stderr
    save({"model.layers.5.eh_proj.weight": torch.ones(48, 96)}, {})
    assert "model.layers.5.eh_proj.weight" in workspace.refusal(*command)
    name = "model.layers.2.mlp.experts.3.up_proj.weight"
    save({name: weights[name].to(torch.float8_e4m3fn)}, {"quantization_config": {"quant_method": "fp8"}})
    assert "FP8" in workspace.refusal(*command)
    save({name: weights[name].to(torch.float8_e4m3fn)}, {})
    assert all(part in workspace.refusal(*command) for part in (name, "F8_E4M3"))
    save({}, {"scoring_func": "softmax"})
    assert "scoring_func" in workspace.refusal(*command)
