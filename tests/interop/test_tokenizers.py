"""Holds token ids to the libraries that define them, on the way in and on the way out."""

import json
import shutil

import pytest
import sentencepiece
import transformers
from drawn_text import BOOK, STRINGS
from published import published
from tokenizers import (
    AddedToken,
    ByteLevelBPETokenizer,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

LLAMA3_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
LLAMA3_WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def assert_same_ids(workspace, tokenizer, encode, end, texts=(*STRINGS, BOOK), flags=()):
    (workspace.folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    ours = workspace.tokenize("texts.jsonl", "--tokenizer", tokenizer, *flags)
    offset = 0
    for text in texts:
        expected = [*encode(text), end]
        same = ours[offset : offset + len(expected)] == expected
        assert same, (text[:500], expected[:200], ours[offset : offset + 200])
        offset += len(expected)
    assert offset == len(ours)


def assert_same_as_tokenizers(workspace, path, end_token):
    theirs = Tokenizer.from_file(str(path))
    end = theirs.token_to_id(end_token)
    for flags in ([], ["--parse-special-tokens"]):
        theirs.encode_special_tokens = not flags
        assert_same_ids(workspace, path, lambda text: theirs.encode(text).ids, end, flags=flags)


@pytest.mark.parametrize(
    ("model", "end_token"),
    [("openai-community/gpt2", "<|endoftext|>"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>")],
)
def test_a_published_tokenizer_gives_its_ids(workspace, model, end_token):
    folder = published(model, "tokenizer*")
    assert_same_as_tokenizers(workspace, f"{folder}/tokenizer.json", end_token)


@pytest.mark.parametrize("style", ["llama3", "qwen"])
def test_a_tokenizer_in_a_familys_style_gives_its_ids(workspace, style):
    theirs = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    words = LLAMA3_WORDS if style == "llama3" else LLAMA3_WORDS.replace("{1,3}", "")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), to_bytes])
    theirs.decoder = decoders.ByteLevel()
    theirs.train_from_iterator(
        STRINGS[:3000], trainers.BpeTrainer(vocab_size=3000, initial_alphabet=to_bytes.alphabet())
    )
    theirs.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>"])
    if style == "llama3":
        start = [("<|begin_of_text|>", theirs.token_to_id("<|begin_of_text|>"))]
        template = processors.TemplateProcessing(single="<|begin_of_text|> $A", special_tokens=start)
        theirs.post_processor = processors.Sequence([processors.ByteLevel(), template])
    else:
        theirs.normalizer = normalizers.NFC()
        theirs.add_tokens([AddedToken("<think>", normalized=False)])
    settings = json.loads(theirs.to_str())
    # As in Llama 3, some words of the vocabulary are out of the merges' reach.
    del settings["model"]["merges"][-1000:]
    (workspace.folder / "made.json").write_text(json.dumps(settings))
    assert_same_as_tokenizers(workspace, workspace.folder / "made.json", "<|end_of_text|>")


@pytest.mark.parametrize("kind", ["unigram", "bpe", "ours"])
def test_a_sentencepiece_model_gives_its_ids(workspace, kind):
    sample = workspace.folder / "sample.txt"
    sample.write_text("\n".join(STRINGS[:500]).replace("\x00", ""))
    path = workspace.folder / "sp.model"
    if kind == "ours":
        workspace.tokenize(sample, "--train-vocab", 2000)
        (workspace.folder / "out.bin.tokenizer/tokenizer.model").rename(path)
    else:
        sentencepiece.SentencePieceTrainer.train(
            input=sample, model_prefix=path.with_suffix(""), vocab_size=900, model_type=kind, minloglevel=2
        )
    theirs = sentencepiece.SentencePieceProcessor(str(path))
    # A unigram model breaks ties by the rounding of its score so far, which starts anew in each passage.
    texts = STRINGS if kind == "unigram" else [*STRINGS, BOOK]
    assert_same_ids(workspace, path, lambda text: theirs.encode(text, add_bos=True), theirs.eos_id(), texts)


def train_pieces(folder, **options):
    """By default with the settings of Llama 2 and Mistral."""
    folder.mkdir()
    settings = dict(model_type="bpe", byte_fallback=True, split_digits=True, allow_whitespace_only_pieces=True)
    settings |= dict(normalization_rule_name="identity", remove_extra_whitespaces=False, vocab_size=1500) | options
    lines = "\n".join(STRINGS[:500]).replace("\x00", "").splitlines()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, minloglevel=2, **settings
        )
    return folder


def on_characters(folder, style):
    """Saves a tokenizer.json with the steps of a published one, around a vocabulary of our text."""
    theirs = transformers.LlamaTokenizer.from_pretrained(train_pieces(folder), add_bos_token=True).backend_tokenizer
    (folder / "tokenizer.model").unlink()
    theirs.pre_tokenizer = {
        "llama2": None,
        "mistral": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "gemma": pre_tokenizers.Split(" ", "merged_with_previous"),
        "no byte fallback": pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.Metaspace()]),
    }[style]
    marks = normalizers.Replace(" ", "▁")
    theirs.normalizer = {"llama2": normalizers.Sequence([normalizers.Prepend("▁"), marks]), "gemma": marks}.get(style)
    theirs.add_tokens([AddedToken("<think>", normalized=False, rstrip=True), AddedToken("FOX", normalized=True)])
    theirs.add_tokens([AddedToken("the", normalized=False, single_word=True, lstrip=True)])
    theirs.add_special_tokens(["<|im_start|>"])
    settings = json.loads(theirs.to_str())
    model = settings["model"]
    model |= {"byte_fallback": style != "no byte fallback", "unk_token": "<unk>"}
    # As in Gemma, a merge reaches across a space. It takes the id of the last piece.
    model["vocab"]["e▁"] = model["vocab"].pop(last := max(model["vocab"], key=model["vocab"].get))
    model["merges"] = [["e", "▁"], *(merge for merge in model["merges"] if last not in merge)]
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("style", ["llama2", "mistral", "gemma", "no byte fallback"])
def test_bpe_on_characters_gives_its_ids(workspace, style):
    assert_same_as_tokenizers(workspace, on_characters(workspace.folder / "made", style) / "tokenizer.json", "</s>")


BEHAVIORS = ("isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next")
FEW = STRINGS[:1000]


def sequence(*steps):
    return pre_tokenizers.Sequence(list(steps))


def assert_same_when_saved(workspace, theirs, texts=FEW):
    theirs.save(str(path := workspace.folder / "made.json"))
    theirs = Tokenizer.from_file(str(path))
    end = theirs.token_to_id("</s>")
    flags = ["--parse-special-tokens", f"--eos-id={end}"]
    assert_same_ids(workspace, path, lambda text: theirs.encode(text).ids, end, texts, flags)


def trained(model, trainer, pre_tokenizer, normalizer=None, **options):
    theirs = Tokenizer(model)
    theirs.pre_tokenizer, theirs.normalizer = pre_tokenizer, normalizer
    settings = dict(special_tokens=["<unk>", "</s>"], show_progress=False) | options
    theirs.train_from_iterator(STRINGS[:150], trainer(vocab_size=1200, **settings))
    return theirs


PRE_TOKENIZERS = {
    "whitespace": pre_tokenizers.Whitespace(),
    "bert": pre_tokenizers.BertPreTokenizer(),
    "delimiter": sequence(pre_tokenizers.CharDelimiterSplit("."), pre_tokenizers.WhitespaceSplit()),
    "falcon": sequence(
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        pre_tokenizers.Digits(),
        pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
    ),
    "first": sequence(
        pre_tokenizers.Whitespace(), pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Punctuation()
    ),
}


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_a_pre_tokenizer_gives_its_ids(workspace, name):
    assert_same_when_saved(workspace, trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer, PRE_TOKENIZERS[name]))


@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_each_way_to_split_gives_its_ids(workspace, behavior):
    # It is trained on whole texts, so that its merges reach across a split that is missed.
    theirs = trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer, None)
    for step in (pre_tokenizers.Punctuation(behavior), pre_tokenizers.Split(Regex(r"[a-z]|\d*"), behavior, True)):
        theirs.pre_tokenizer = step
        assert_same_when_saved(workspace, theirs, FEW[:300])


NORMALIZERS = {
    "folding": [normalizers.Nmt(), normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()],
    "stripping": [normalizers.Strip(), normalizers.Replace(Regex("[ =]{2,}"), "-"), normalizers.NFC()],
    "anchors": [normalizers.Replace(Regex(r"(?<!\n)^"), "▁"), normalizers.Replace(Regex(" |$"), "▁")],
}


@pytest.mark.parametrize("name", NORMALIZERS)
def test_a_unigram_model_after_a_normalizer_gives_its_ids(workspace, name):
    marks = pre_tokenizers.Metaspace(prepend_scheme="first")
    normalizer = normalizers.Sequence(NORMALIZERS[name])
    theirs = trained(models.Unigram(), trainers.UnigramTrainer, marks, normalizer, unk_token="<unk>")
    assert_same_when_saved(workspace, theirs)


def test_a_unigram_model_on_bytes_gives_its_ids(workspace):
    in_bytes = pre_tokenizers.ByteLevel()
    theirs = trained(models.Unigram(), trainers.UnigramTrainer, in_bytes, initial_alphabet=in_bytes.alphabet())
    assert_same_when_saved(workspace, theirs)


def unigram_from_pieces(folder):
    """With byte fallback and without a pre-tokenizer, so that one lattice spans a whole text."""
    path = train_pieces(folder, model_type="unigram", vocab_size=1300) / "tokenizer.model"
    pieces = sentencepiece.SentencePieceProcessor(str(path))
    scores = [(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(len(pieces))]
    theirs = Tokenizer(models.Unigram(scores, 0, byte_fallback=True))
    theirs.add_special_tokens(["<unk>", "<s>", "</s>"])
    theirs.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    transformers.PreTrainedTokenizerFast(tokenizer_object=theirs, eos_token="</s>").save_pretrained(folder)
    return folder


def download(model, folder, *patterns):
    source = published(model, *patterns)
    folder.mkdir()
    for pattern in patterns:
        for file in source.glob(pattern):
            shutil.copy(file, folder)
    return folder


@pytest.mark.parametrize("model", ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
def test_a_published_unigram_tokenizer_gives_its_ids(workspace, model):
    folder = download(model, workspace.folder / "made", "tokenizer.json")
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = theirs.token_to_id("</s>")
    flags = ["--parse-special-tokens"]
    assert_same_ids(workspace, folder, lambda text: theirs.encode(text).ids[:-1], end, STRINGS[:2000], flags)


def vocab_and_merges(folder, **config):
    theirs = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<s>", "</s>", "<unk>", "<pad>", "<mask>"]
    theirs.train_from_iterator(STRINGS[:300], vocab_size=1000, special_tokens=special, show_progress=False)
    folder.mkdir()
    theirs.save_model(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "config",
    [
        dict(tokenizer_class="GPT2Tokenizer", add_bos_token=True, add_prefix_space=True, bos_token="<s>"),
        dict(tokenizer_class="Qwen2Tokenizer", added_tokens_decoder={"1000": {"content": "<think>"}}),
        dict(tokenizer_class="GPTNeoXTokenizerFast", eos_token="<|im_start|>"),
        dict(tokenizer_class="RobertaTokenizer"),
    ],
    ids=lambda config: config["tokenizer_class"],
)
def test_vocab_and_merges_give_the_ids_of_their_class(workspace, config):
    folder = vocab_and_merges(workspace.folder / "made", **config)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    end = -1 if config["tokenizer_class"] == "RobertaTokenizer" else None
    flags = ["--parse-special-tokens"]
    assert_same_ids(workspace, folder, lambda text: theirs.encode(text)[:end], theirs.eos_token_id, FEW, flags)


def assert_same_as_auto_tokenizer(workspace, ours, theirs, texts=STRINGS):
    loaded = transformers.AutoTokenizer.from_pretrained(theirs)
    assert_same_ids(workspace, ours, loaded.encode, loaded.eos_token_id, texts, ["--parse-special-tokens"])


@pytest.mark.parametrize("legacy", [False, True])
def test_tokens_beside_a_sentencepiece_model_are_added_as_transformers_adds_them(workspace, legacy):
    folder = train_pieces(workspace.folder / "made")
    added = {"1500": {"content": "<think>", "special": False}, "1501": {"content": "<|im_start|>", "special": True}}
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": legacy, "eos_token": "<|im_start|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}))
    assert_same_as_auto_tokenizer(workspace, folder, folder)


def make_tokenizer(workspace, kind):
    folder = workspace.folder / "made"
    if kind in ("bytes", "trained"):
        workspace.run("tokenize", "text.txt", "-o", "made.bin", *(["--train-vocab=1500"] if kind == "trained" else []))
        return workspace.folder / "made.bin.tokenizer"
    if kind == "user-defined pieces":
        return train_pieces(folder, user_defined_symbols=["FOX", "->"], byte_fallback=False)
    if kind == "added tokens":
        (train_pieces(folder) / "added_tokens.json").write_text('{"<think>": 1500}')
        return folder
    if kind == "vocab and merges":
        return vocab_and_merges(folder, tokenizer_class="GPT2Tokenizer", add_bos_token=True)
    if kind == "unigram":
        return unigram_from_pieces(folder)
    if kind == "llama2":
        (on_characters(folder, kind) / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
        return folder
    return shutil.copytree(published(kind, "tokenizer*"), folder, ignore=lambda *_: ["config.json"])


def export_with(workspace, family, tokenizer):
    sizes = f"--model.name={family} --model.dim=16 --model.n_layers=1 --model.n_heads=2 --model.ffn_hidden_dim=8"
    workspace.run(
        *f"train config.toml {sizes} --training.dataset_path=text.txt --training.steps=0 --job.dump_folder=run".split(),
        f"--model.hf_assets_path={tokenizer}",
    )
    workspace.run("export", "run", "exported")
    return workspace.folder / "exported"


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "trained") for family in ("llama3", "mistral", "qwen2", "qwen3")),
        ("qwen2", "bytes"),
        *((family, "trained") for family in ("qwen3_5_moe_text", "gemma3_text", "phi3")),
        ("mistral", "user-defined pieces"),
        ("qwen3", "added tokens"),
        ("llama3", "llama2"),
        ("mistral", "vocab and merges"),
        ("qwen2", "vocab and merges"),
        ("mistral", "unigram"),
        ("llama3", "openai-community/gpt2"),
        ("qwen2", "openai-community/gpt2"),
        ("llama3", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_an_exports_tokenizer_gives_the_ids_that_training_saw(workspace, family, kind):
    (workspace.folder / "text.txt").write_text("\n".join(STRINGS[:500]).replace("\x00", ""))
    made = make_tokenizer(workspace, kind)
    exported = export_with(workspace, family, made)
    assert_same_as_auto_tokenizer(workspace, made, exported, STRINGS if family == "llama3" else STRINGS[:2000])


def test_a_unigram_model_that_normalizes_is_exported(workspace):
    (workspace.folder / "text.txt").write_text("a few words " * 20)
    options = dict(model_type="unigram", normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True)
    made = train_pieces(workspace.folder / "made", vocab_size=900, byte_fallback=False, **options)
    texts = ["  the quick  Brown FOX\n", "ﬁ ™ naïve\tStraße 日本語 ", "</s> isn't", ""]
    assert_same_as_auto_tokenizer(workspace, made, export_with(workspace, "llama3", made), texts)
