import json

import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

SHARDED = "--nproc 6 --parallelism.tensor_parallel_degree=3"
IMPORT = "--checkpoint.initial_load_in_hf --checkpoint.initial_load_path"


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def first_loss(model, tokens):
    samples = torch.tensor(tokens[:97]).unfold(0, 25, 24)
    with torch.no_grad():
        logits = model(samples[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten()).item()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--model.tie_embeddings",
        "--model.rope_scaling=8 --model.rope_theta=500000",
        "--model.rope_scaling=32 --model.tie_embeddings",
        "--model.name=qwen3 --model.norm_eps=1e-6",
        "--model.name=qwen3 --model.tie_embeddings",
    ],
)
def test_an_export_gives_our_logits(workspace, sizes, flags):
    workspace.train(f"{sizes} {flags} {SHARDED}")
    workspace.run("export", "run", "exported", "--max-shard-size=40KB")
    assert len(list((workspace.folder / "exported").glob("*.safetensors"))) > 1
    prompt = ",".join(map(str, workspace.tokens[:300]))
    ours = json.loads(
        workspace.run("generate", "run", f"--prompt-ids={prompt}", "--max-new-tokens=5", "--json", "--logits")
    )
    with torch.no_grad():
        theirs = load(workspace.folder / "exported")(torch.tensor([ours["ids"][:-1]])).logits[0]
    torch.testing.assert_close(torch.tensor(ours["logits"]), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "dtype", "tied", "shard_size"),
    [("llama", "float32", False, "1GB"), ("llama", "bfloat16", True, "20KB"), ("qwen3", "float16", False, "20KB")],
)
def test_an_import_gives_their_loss_and_exports_the_same_bits(workspace, family, dtype, tied, shard_size):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=42,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=10,
        intermediate_size=53,
        vocab_size=101,
        tie_word_embeddings=tied,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=1 if parameter.dim() == 1 else 0, std=0.2)
    source = workspace.folder / "source"
    model.to(getattr(torch, dtype)).save_pretrained(source, max_shard_size=shard_size)

    rows = workspace.train(f"{SHARDED} --training.steps=1 --optimizer.lr=0 {IMPORT} source")
    assert rows[0]["loss"] == pytest.approx(first_loss(load(source), workspace.tokens), abs=1e-5)
    workspace.run("export", "run", "exported", f"--dtype={dtype}")
    torch.testing.assert_close(tensors(workspace.folder / "exported"), tensors(source), atol=0, rtol=0)
    assert load(workspace.folder / "exported").config.eos_token_id == config.eos_token_id


def test_a_published_model_imports_with_its_loss(workspace):
    try:
        source = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safetensors", "tokenizer*"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    text = " ".join(f"The square of {number} is {number**2}." for number in range(30))
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text)["input_ids"]
    torch.tensor(tokens).numpy().astype("<u2").tofile(workspace.folder / "tokens.bin")
    rows = workspace.train(f"{SHARDED} --training.steps=1 --checkpoint.no_enable {IMPORT}", source)
    expected = first_loss(load(source), tokens)
    print(f"loss: {rows[0]['loss']} here, {expected} in transformers")
    assert rows[0]["loss"] == pytest.approx(expected, abs=1e-4)


def exported_prompt_ids(workspace, flags, prompt):
    workspace.train(f"--model.dim=16 --model.n_layers=1 --model.n_heads=2 --training.dataset_path=text.txt {flags}")
    workspace.run("export", "run", "exported")
    return json.loads(workspace.run("generate", "run", "--prompt", prompt, "--max-new-tokens=0", "--json"))["ids"]


def test_the_byte_tokenizer_is_exported(workspace):
    text = "".join(map(chr, range(1, 400))) + " 日本語 🙂"
    (workspace.folder / "text.txt").write_bytes(text.encode())
    ours = exported_prompt_ids(workspace, "", text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workspace.folder / "exported")
    assert tokenizer(text)["input_ids"] == ours == list(text.encode())
    assert tokenizer.eos_token_id == 256


def test_a_sentencepiece_model_is_exported(workspace):
    text = workspace.folder / "text.txt"
    text.write_text("".join(f"the square of {number} is {number**2}\n" for number in range(300)))
    sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=workspace.folder / "sp", vocab_size=40)
    ours = exported_prompt_ids(workspace, "--model.tokenizer_path=sp.model", "the square of 12")
    exported = sentencepiece.SentencePieceProcessor(str(workspace.folder / "exported/tokenizer.model"))
    assert exported.encode("the square of 12", add_bos=True) == ours


def test_a_tokenizer_json_without_a_class_is_exported(workspace):
    try:
        source = snapshot_download("openai-community/gpt2", allow_patterns=["tokenizer*"])
    except OSError as error:
        pytest.skip(f"the tokenizer cannot be downloaded: {error}")
    text = "It's  12345 o'clock in 日本.\n" * 9
    (workspace.folder / "text.txt").write_text(text)
    ours = exported_prompt_ids(workspace, f"--model.hf_assets_path={source}", text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workspace.folder / "exported")
    assert tokenizer(text)["input_ids"] == ours
    assert tokenizer.eos_token_id == 50256
