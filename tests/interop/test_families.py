"""Each family against `transformers`. A new family adds its rows to the tables, and needs no test of its own."""

import json
from dataclasses import dataclass

import pytest
import torch
import transformers
from test_transformers import IMPORT, tensors

# Two ranks divide only the query heads, so they share a key-value head. No window divides a rank's tokens.
SIZES = dict(hidden_size=42, num_hidden_layers=5, num_attention_heads=6, num_key_value_heads=3, head_dim=12)
SIZES |= dict(intermediate_size=53, vocab_size=101, max_position_embeddings=256, rms_norm_eps=1e-3)
SIZES |= dict(bos_token_id=None, eos_token_id=None, pad_token_id=None)
# The large epsilon keeps Adam from magnifying the rounding of gradients that are nearly 0.
RECIPE = "--optimizer.lr=0.01 --optimizer.eps=0.01 --lr_scheduler.decay_ratio=0"
SHARDED = "--nproc 4 --parallelism.tensor_parallel_degree=2"
PIPELINED = "--nproc 4 --parallelism.pipeline_parallel_degree=2 --parallelism.context_parallel_degree=2"


@dataclass
class Case:
    settings: dict  # of config.json, over SIZES
    has_experts: bool = False
    seq_len: int = 24
    prompt_length: int = 10


def rope(rope_type="default", theta=100.0, **details):
    return {"rope_type": rope_type, "rope_theta": theta, **details}


def layer_types(pattern):
    return [{"S": "sliding_attention", "F": "full_attention", "L": "linear_attention"}[kind] for kind in pattern]


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=8)
LONG_ROPE = rope("longrope", partial_rotary_factor=0.5, short_factor=[1.1, 1.7], long_factor=[2.5, 6.0])
GEMMA = dict(model_type="gemma3_text", sliding_window=7, layer_types=layer_types("SSFSF"), query_pre_attn_scalar=17)
GEMMA["rope_parameters"] = {"full_attention": rope("linear", 500.0, factor=8.0), "sliding_attention": rope(theta=30.0)}

EXPERTS = dict(moe_intermediate_size=17, num_experts_per_tok=3, first_k_dense_replace=1, routed_scaling_factor=1.7)
GLM = EXPERTS | dict(model_type="glm4_moe", n_routed_experts=9, n_group=3, topk_group=2, n_shared_experts=2)
# Only its folder's own code knows the type "kimi_k2", and is DeepSeek's. The ramp of its YaRN is a step.
KIMI = EXPERTS | dict(model_type="deepseek_v3", n_routed_experts=7, n_group=1, topk_group=1, num_key_value_heads=6)
KIMI |= dict(q_lora_rank=9, kv_lora_rank=11, qk_nope_head_dim=6, qk_rope_head_dim=8, v_head_dim=10, head_dim=8)
KIMI["rope_parameters"] = YARN | dict(beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
# Two ranks do not divide the three heads of keys, so they get two and one.
HYBRID = dict(linear_num_key_heads=3, linear_num_value_heads=6, linear_key_head_dim=5, linear_value_head_dim=7)
HYBRID |= dict(rope_parameters=rope(partial_rotary_factor=0.5))
SHARED_EXPERT = dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=17, shared_expert_intermediate_size=19)
QWEN3_5 = HYBRID | dict(model_type="qwen3_5_text", layer_types=layer_types("LFLLF"), linear_conv_kernel_dim=3)
QWEN3_5_MOE = HYBRID | SHARED_EXPERT | dict(model_type="qwen3_5_moe_text")

CASES = {
    "smollm3": Case(dict(model_type="smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=7)),
    "olmo2": Case(dict(model_type="olmo2", attention_bias=True)),
    "olmo3": Case(
        dict(
            model_type="olmo3", sliding_window=7, rope_parameters={"full_attention": YARN, "sliding_attention": rope()}
        )
    ),
    "granite": Case(
        dict(model_type="granite", tie_word_embeddings=True, mlp_bias=True, attention_multiplier=0.11)
        | dict(embedding_multiplier=3.0, residual_multiplier=0.6, logits_scaling=1.7)
    ),
    # Training takes LongRoPE's long factors, and generation starts with the short ones.
    "phi3": Case(
        dict(model_type="phi3", hidden_size=54, head_dim=8, sliding_window=13)
        | dict(original_max_position_embeddings=16, rope_parameters=LONG_ROPE)
    ),
    "gemma3_text": Case(GEMMA | dict(final_logit_softcapping=2.5)),
    "ministral": Case(dict(model_type="ministral", sliding_window=7, layer_types=layer_types("FSSSF"))),
    "ministral3": Case(dict(model_type="ministral3", rope_parameters=YARN | {"llama_4_scaling_beta": 0.4})),
    "olmoe": Case(dict(model_type="olmoe", hidden_size=72, num_experts=7, num_experts_per_tok=3), has_experts=True),
    "glm4_moe": Case(GLM | dict(attention_bias=True, use_qk_norm=True), has_experts=True),
    "gpt_oss": Case(
        dict(model_type="gpt_oss", num_local_experts=7, num_experts_per_tok=3, sliding_window=7, swiglu_limit=1.5),
        has_experts=True,
    ),
    "kimi_k2": Case(KIMI, has_experts=True),
    "qwen3_next": Case(
        HYBRID | SHARED_EXPERT | dict(model_type="qwen3_next", mlp_only_layers=[1], attention_bias=True),
        has_experts=True,
    ),
    "qwen3_5_text": Case(QWEN3_5 | dict(tie_word_embeddings=True), seq_len=68, prompt_length=66),
    "qwen3_5_moe_text": Case(QWEN3_5_MOE, has_experts=True),
}

# These are the whole config.json of a multimodal model.
SIGLIP = dict(
    hidden_size=8, intermediate_size=9, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
)
QWEN_VISION = dict(depth=1, hidden_size=8, intermediate_size=9, num_heads=2, patch_size=2, out_hidden_size=42)
MULTIMODAL = {
    "gemma3": dict(model_type="gemma3", text_config=SIZES | GEMMA, vision_config=SIGLIP, mm_tokens_per_image=1),
    "mistral3": dict(model_type="mistral3", text_config=SIZES | CASES["ministral3"].settings, image_token_index=0)
    | dict(vision_config=SIGLIP | dict(model_type="pixtral"), tie_word_embeddings=False),
    "qwen3_5": dict(model_type="qwen3_5", text_config=SIZES | QWEN3_5, vision_config=QWEN_VISION),
    "qwen3_5_moe": dict(model_type="qwen3_5_moe", text_config=SIZES | QWEN3_5_MOE, vision_config=QWEN_VISION),
}

# A run from scratch starts from the family's debugmodel, with these flags.
FROM_SCRATCH = {
    "smollm3": "",
    "olmo2": "",
    "olmo3": "--model.sliding_window=7 --model.rope_type=yarn --model.rope_scaling=4 --model.rope_original_context=8",
    "granite": "",
    "phi3": "--model.rope_type=longrope --model.rope_original_context=32 --model.rope_scaling=4 "
    "--model.rope_short_factors=[1,2,3] --model.rope_long_factors=[4,5,6]",
    "gemma3_text": "--model.sliding_window=7 --model.logit_soft_cap=3",
    "ministral": "--model.sliding_window=7",
    "ministral3": "--model.rope_original_context=8",
    "olmoe": "",
    "glm4_moe": "--model.moe_inter_dim=17",
    "gpt_oss": "--model.sliding_window=7 --model.rope_scaling=1 --model.swiglu_limit=1 --model.swiglu_alpha=1.2",
    "kimi_k2": "--model.n_kv_heads=6 --model.qk_nope_head_dim=4 --model.qk_rope_head_dim=4 --model.v_head_dim=5 "
    "--model.kv_lora_rank=11 --model.moe_inter_dim=17",
    "qwen3_next": "--model.moe_inter_dim=17",
    "qwen3_5_text": "--model.linear_pattern=FL --model.linear_key_head_dim=6",
    "qwen3_5_moe_text": "",
}


def sized(width, layers, heads, kv_heads, ffn, vocabulary, tied=False, **more):
    sizes = dict(hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=kv_heads)
    return sizes | dict(intermediate_size=ffn, vocab_size=vocabulary, tie_word_embeddings=tied) | more


# The sizes in the config.json of each published model, by our family and flavor.
PUBLISHED = {
    ("smollm3", "3B"): sized(2048, 36, 16, 4, 11008, 128256, tied=True),
    ("olmo2", "1B"): sized(2048, 16, 16, 16, 8192, 100352),
    ("olmo2", "7B"): sized(4096, 32, 32, 32, 11008, 100352),
    ("olmo2", "13B"): sized(5120, 40, 40, 40, 13824, 100352),
    ("olmo2", "32B"): sized(5120, 64, 40, 8, 27648, 100352),
    ("olmo3", "7B"): sized(4096, 32, 32, 32, 11008, 100278),
    ("olmo3", "32B"): sized(5120, 64, 40, 8, 27648, 100278),
    ("granite", "2B"): sized(2048, 40, 32, 8, 8192, 49159, tied=True),
    ("granite", "8B"): sized(4096, 40, 32, 8, 12800, 49159, tied=True),
    ("phi3", "mini"): sized(3072, 32, 32, 32, 8192, 32064),
    ("phi3", "medium"): sized(5120, 40, 40, 10, 17920, 32064),
    ("phi3", "4-mini"): sized(3072, 32, 24, 8, 8192, 200064, tied=True),
    ("phi3", "4"): sized(5120, 40, 40, 10, 17920, 100352),
    ("gemma3_text", "270M"): sized(640, 18, 4, 1, 2048, 262144, tied=True),
    ("gemma3_text", "1B"): sized(1152, 26, 4, 1, 6912, 262144, tied=True),
    ("gemma3_text", "4B"): sized(2560, 34, 8, 4, 10240, 262208, tied=True),
    ("gemma3_text", "12B"): sized(3840, 48, 16, 8, 15360, 262208, tied=True),
    ("gemma3_text", "27B"): sized(5376, 62, 32, 16, 21504, 262208, tied=True, head_dim=128),
    ("ministral", "8B"): sized(4096, 36, 32, 8, 12288, 131072, head_dim=128),
    ("ministral3", "3B"): sized(3072, 26, 32, 8, 9216, 131072, tied=True),
    ("ministral3", "8B"): sized(4096, 34, 32, 8, 14336, 131072),
    ("ministral3", "14B"): sized(5120, 40, 32, 8, 16384, 131072),
    ("olmoe", "1B-7B"): sized(2048, 16, 16, 16, 1024, 50304, num_experts=64),
    ("glm4_moe", "106B-A12B"): sized(4096, 46, 96, 8, 10944, 151552, head_dim=128, attention_bias=True),
    ("glm4_moe", "355B-A32B"): sized(5120, 92, 96, 8, 12288, 151552, head_dim=128, attention_bias=True)
    | dict(n_routed_experts=160, moe_intermediate_size=1536, first_k_dense_replace=3, use_qk_norm=True),
    ("gpt_oss", "20B"): sized(2880, 24, 64, 8, 2880, 201088, num_local_experts=32),
    ("gpt_oss", "120B"): sized(2880, 36, 64, 8, 2880, 201088, num_local_experts=128),
    ("kimi_k2", "1T-A32B"): sized(7168, 61, 64, 64, 18432, 163840, n_routed_experts=384, first_k_dense_replace=1)
    | dict(model_type="deepseek_v3"),
    ("qwen3_next", "80B-A3B"): sized(2048, 48, 16, 2, 5120, 151936),
    ("qwen3_5_text", "0.8B"): sized(1024, 24, 8, 2, 3584, 248320, tied=True, linear_num_value_heads=16),
    ("qwen3_5_text", "2B"): sized(2048, 24, 8, 2, 6144, 248320, tied=True, linear_num_value_heads=16),
    ("qwen3_5_text", "4B"): sized(2560, 32, 16, 4, 9216, 248320, tied=True),
    ("qwen3_5_text", "9B"): sized(4096, 32, 16, 4, 12288, 248320),
    ("qwen3_5_text", "27B"): sized(5120, 64, 24, 4, 17408, 248320, linear_num_value_heads=48),
    ("qwen3_5_moe_text", "35B-A3B"): sized(2048, 40, 16, 2, 0, 248320),
    ("qwen3_5_moe_text", "122B-A10B"): sized(3072, 48, 32, 2, 0, 248320, linear_num_value_heads=64)
    | dict(moe_intermediate_size=1024, shared_expert_intermediate_size=1024),
    ("qwen3_5_moe_text", "397B-A17B"): sized(4096, 60, 32, 2, 0, 248320, linear_num_value_heads=64, num_experts=512)
    | dict(moe_intermediate_size=1024, shared_expert_intermediate_size=1024),
}


def config_of(settings):
    # A config keeps and changes the dicts that it is given.
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))


def drawn_model(settings, auto=transformers.AutoModelForCausalLM):
    """Every vector is drawn around its initial value, since gains of 1 and biases of 0 hide faults."""
    torch.manual_seed(0)
    model = auto.from_config(config_of(settings), experts_implementation="eager")
    for tensor in model.state_dict().values():
        noise = 0.2 * torch.randn_like(tensor)
        tensor.copy_(tensor + noise if tensor.dim() == 1 else noise)
    return model


def load(folder, auto=transformers.AutoModelForCausalLM):
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def their_step(model, tokens, step, seq_len=24):
    """Returns the loss and the gradient norm of a step, counted from 1, as a line of our metrics has them."""
    samples = torch.tensor(tokens).unfold(0, seq_len + 1, seq_len)[4 * (step - 1) : 4 * step]
    model.zero_grad()
    logits = model(input_ids=samples[:, :-1], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())
    loss.backward()
    gradients = [weight.grad.double().flatten() for weight in model.parameters() if weight.grad is not None]
    return {"loss": loss.item(), "grad_norm": torch.cat(gradients).norm().item()}


def assert_same_step(ours, theirs):
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


def assert_same_greedy_ids(workspace, folder, model, prompt_length):
    prompt = workspace.tokens[:prompt_length].tolist()
    flags = [f"--prompt-ids={','.join(map(str, prompt))}", "--temperature=0", "--max-new-tokens=12"]
    ours = json.loads(workspace.run("generate", folder, *flags, "--json", "--logits"))
    theirs = model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    assert ours["ids"] == theirs.sequences[0].tolist()
    # A random model soon repeats one id, so the ids alone would say little about the cache.
    torch.testing.assert_close(torch.tensor(ours["logits"][-12:]), torch.cat(theirs.logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_family_trains_resumes_exports_and_generates_as_theirs(workspace, name):
    case = CASES[name]
    drawn_model(SIZES | case.settings).save_pretrained(workspace.folder / "source")
    source = load(workspace.folder / "source")
    flags = f"{RECIPE} --training.seq_len={case.seq_len} {IMPORT} source"
    flags += " --moe.balance_loss=0" if case.has_experts else ""
    split = f"{flags} --parallelism.expert_parallel_degree=2" if case.has_experts else flags

    expected = their_step(source, workspace.tokens, 1, case.seq_len)
    alone = workspace.train(flags, name="alone")
    assert_same_step(alone[0], expected)
    assert_same_step(workspace.train(f"{split} {SHARDED} --training.steps=1")[0], expected)

    workspace.run("export", "run", "exported")
    exported = load(workspace.folder / "exported")
    expected = their_step(exported, workspace.tokens, 2, case.seq_len)
    assert expected["loss"] != pytest.approx(their_step(source, workspace.tokens, 2, case.seq_len)["loss"], abs=2e-4)
    assert_same_greedy_ids(workspace, "run", exported, case.prompt_length)

    # The third step depends on the optimizer's state from the other mesh.
    _, second, third = workspace.train(f"{split} {PIPELINED}")
    assert_same_step(second, expected)
    assert_same_step(third, alone[2])


@pytest.mark.parametrize("name", ["ministral3", "qwen3_5_text", "gemma3_text"])
def test_a_document_has_the_loss_that_it_has_alone(workspace, name):
    model = drawn_model(SIZES | CASES[name].settings)
    model.save_pretrained(workspace.folder / "source")
    end = 7
    workspace.tokens[workspace.tokens < 10] = end
    workspace.tokens.astype("<u2").tofile(workspace.folder / "tokens.bin")
    total = 0.0
    for sample in torch.tensor(workspace.tokens).unfold(0, 25, 24)[:4]:
        starts = (sample[:-2] == end).nonzero().flatten() + 1
        for ids, targets in zip(sample[:-1].tensor_split(starts), sample[1:].tensor_split(starts), strict=True):
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    flags = f"--training.steps=1 --model.document_mask --model.eos_id={end} {IMPORT} source"
    (row,) = workspace.train(f"{flags} --nproc 2 --parallelism.context_parallel_degree=2")
    assert row["loss"] == pytest.approx(total / (4 * 24), abs=1e-4)


@pytest.mark.parametrize("name", ["phi3", "qwen3_5_text", "gpt_oss"])
def test_a_choice_has_the_score_that_it_has_alone(workspace, name):
    model = drawn_model(SIZES | CASES[name].settings | dict(vocab_size=257))
    model.save_pretrained(workspace.folder / "source")
    # The sequences lie on both sides of LongRoPE's original context, also within one question.
    contexts, choices = ["Ice", "Twelve bytes", "A context of well over sixteen bytes"], ["is", "melts in the sun"]
    records = [json.dumps({"context": context, "choices": choices, "label": 0}) for context in contexts]
    (workspace.folder / "questions.jsonl").write_text("\n".join(records))

    def score(context, choice):
        ids = torch.tensor(list(f"{context} {choice}".encode()))
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        return logits.log_softmax(-1).gather(1, ids[1:, None])[len(context) - 1 :].sum().item()

    workspace.run("tokenize", "config.toml", "--output=bytes.bin")
    flags = ["--choices=questions.jsonl", "--tokenizer=bytes.bin.tokenizer", "--json"]
    ours = json.loads(workspace.run("eval", "source", *flags))
    theirs = [[score(context, choice) for choice in choices] for context in contexts]
    torch.testing.assert_close(torch.tensor(ours["log_likelihoods"]), torch.tensor(theirs), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("smollm3", {"use_sliding_window": False, "sliding_window": 7}), ("gpt_oss", {"rope_parameters": None})],
)
def test_a_rare_spelling_means_what_it_does_to_them(workspace, name, changes):
    drawn_model(SIZES | CASES[name].settings).save_pretrained(workspace.folder / "source")
    file = workspace.folder / "source/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    (row,) = workspace.train(f"--training.steps=1 --moe.balance_loss=0 {IMPORT} source")
    assert_same_step(row, their_step(load(workspace.folder / "source"), workspace.tokens, 1))


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_folder_trains_its_text_model_and_keeps_the_rest(workspace, name):
    auto = transformers.AutoModelForImageTextToText
    source, exported = workspace.folder / "source", workspace.folder / "exported"
    drawn_model(MULTIMODAL[name], auto).to(torch.bfloat16).save_pretrained(source)
    (source / "preprocessor_config.json").write_text('{"size": 8}')
    before = {name: tensor.clone() for name, tensor in tensors(source).items()}
    expected = their_step(load(source, auto), workspace.tokens, 1)
    assert_same_step(workspace.train(f"{RECIPE} --nproc 2 --training.steps=1 {IMPORT} source")[0], expected)

    # The checkpoints alone carry the other tensors, also through a resume on another mesh.
    source.rename(workspace.folder / "gone")
    rows = workspace.train(f"{RECIPE} --checkpoint.interval=1 --checkpoint.async_mode=async")
    workspace.run("export", "run/checkpoint/step-2", "exported")
    assert_same_step(rows[2], their_step(load(exported, auto), workspace.tokens, 3))
    after = tensors(exported)
    # The export stacks the experts, as the published folders do, and `save_pretrained` does not.
    assert all(".experts." in name for name in after.keys() ^ before.keys())
    untrained = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert len(untrained) > 5
    torch.testing.assert_close(
        [after[name] for name in untrained], [before[name] for name in untrained], atol=0, rtol=0
    )
    assert (exported / "preprocessor_config.json").read_text() == '{"size": 8}'


@pytest.mark.parametrize("family", FROM_SCRATCH)
def test_a_model_from_scratch_is_exported_as_its_family(workspace, family):
    sizes = dict(dim=48, n_layers=6, n_heads=6, n_kv_heads=3, head_dim=8, ffn_hidden_dim=53, vocab_size=101)
    flags = " ".join(f"--model.{key}={value}" for key, value in sizes.items())
    flags += f" --model.name={family} --model.flavor=debugmodel --model.init_std=0.2 {FROM_SCRATCH[family]}"
    flags += " --training.steps=1 --optimizer.lr=0 --moe.bias_update_rate=0"
    (row,) = workspace.train(f"{flags} --checkpoint.last_save_in_hf")
    model = load(workspace.folder / "run/checkpoint/hf-step-1")
    assert row["loss"] == pytest.approx(their_step(model, workspace.tokens, 1)["loss"], abs=1e-4)


@pytest.mark.parametrize(("family", "flavor"), PUBLISHED)
def test_plan_counts_the_parameters_of_a_published_model(workspace, family, flavor):
    with torch.device("meta"):
        config = config_of({"model_type": family} | PUBLISHED[family, flavor])
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    flags = [f"--model.name={family}", f"--model.flavor={flavor}", "--world-size=1", "--device=cpu", "--json"]
    assert json.loads(workspace.run("plan", "config.toml", *flags))["parameters"] == expected
