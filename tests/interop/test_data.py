"""Holds tokenizing and the data formats to the libraries that define them."""

import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
LLAMA3_WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = [
    *"the quick Brown FOX isn't THEY'LL I'd we've it’s naïve Straße İstanbul ǅ ſ 'ſ".split(),
    *'def main(): x+=1; a->b {} ]]; // /* \\n "q" #include <vector> 0xFF snake_case camelCase ... !!!'.split(),
    *"日本語のテキスト。 中文，测试 한국어 ไทย العربية עברית Привет हिन्दी ½ Ⅷ ٣٤٥ １２３ ﬁ ™".split(),
    *"🙂 👩‍👩‍👧 🇩🇪 ❤️ 👍🏽 <|endoftext|> <|end_of_text|> <|im_start|> <s> </s> <unk> <think> ▁".split(),
    *["e\u0301", "\u1112\u1161\u11ab", "a\u0323\u0307", "\u212b", "\ufeff", "\u200b", "\x00", "\x04", "\x7f"],
]
SPACES = ["", " ", " ", " ", "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "\u2028", "\x85", "\u180e", "\x1c"]


def varied_strings(count):
    draw = random.Random(0)

    def piece():
        kind = draw.random()
        if kind < 0.1:
            return str(draw.randrange(10 ** draw.randint(1, 14)))
        if kind < 0.15:
            return draw.choice(" \n=-") * draw.randint(2, 70)
        if kind < 0.2:
            first, last = draw.choice([(0x21, 0x24F), (0x391, 0x3A1), (0x4E00, 0x9FA5), (0x1F600, 0x1F64F)])
            return "".join(chr(draw.randint(first, last)) for _ in range(draw.randint(1, 9)))
        return draw.choice(PIECES)

    return ["".join(draw.choice(SPACES) + piece() for _ in range(draw.randint(0, 25))) for _ in range(count)]


STRINGS = varied_strings(10_000)
# Longer than a passage, so it is tokenized in parts.
BOOK = " ".join(STRINGS[:6000])


def tokenize(workspace, source, *flags):
    workspace.run("tokenize", source, "--output", "out.bin", *flags)
    description = json.loads((workspace.folder / "out.bin.json").read_text())
    return np.fromfile(workspace.folder / "out.bin", dtype=description["dtype"]).tolist()


def assert_same_ids(workspace, tokenizer, encode, end, texts=(*STRINGS, BOOK)):
    (workspace.folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    ours = tokenize(workspace, "texts.jsonl", "--tokenizer", tokenizer)
    offset = 0
    for text in texts:
        expected = [*encode(text), end]
        same = ours[offset : offset + len(expected)] == expected
        assert same, repr(text[:500])
        offset += len(expected)
    assert offset == len(ours)


def assert_same_as_tokenizers(workspace, path, end_token):
    theirs = Tokenizer.from_file(str(path))
    theirs.encode_special_tokens = True
    assert_same_ids(workspace, path, lambda text: theirs.encode(text).ids, theirs.token_to_id(end_token))


@pytest.mark.parametrize(
    ("model", "end_token"),
    [("openai-community/gpt2", "<|endoftext|>"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>")],
)
def test_a_published_tokenizer_gives_its_ids(workspace, model, end_token):
    try:
        folder = snapshot_download(model, allow_patterns=["tokenizer*"])
    except OSError as error:
        pytest.skip(f"the tokenizer cannot be downloaded: {error}")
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
        tokenize(workspace, sample, "--train-vocab", 2000)
        (workspace.folder / "out.bin.tokenizer/tokenizer.model").rename(path)
    else:
        sentencepiece.SentencePieceTrainer.train(
            input=sample, model_prefix=path.with_suffix(""), vocab_size=900, model_type=kind, minloglevel=2
        )
    theirs = sentencepiece.SentencePieceProcessor(str(path))
    # A unigram model breaks ties by the rounding of its score so far, which starts anew in each passage.
    texts = STRINGS if kind == "unigram" else [*STRINGS, BOOK]
    assert_same_ids(workspace, path, lambda text: theirs.encode(text, add_bos=True), theirs.eos_id(), texts)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (pa.string(), {}),
        (pa.large_string(), {"compression": "zstd", "use_dictionary": False, "data_page_version": "2.0"}),
        (
            pa.string(),
            {"compression": "gzip", "use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
        ),
        (pa.dictionary(pa.int32(), pa.string()), {"compression": "none"}),
    ],
)
def test_parquet_gives_its_documents(workspace, kind, options):
    texts = STRINGS[:2500]
    table = pa.table({"tags": [["a"]] * len(texts), "text": pa.array(texts, kind), "id": range(len(texts))})
    pq.write_table(table, workspace.folder / "000_00000.PARQUET", row_group_size=1000, data_page_size=4096, **options)
    assert tokenize(workspace, "*.PARQUET") == [token for text in texts for token in (*text.encode(), 256)]


def test_bad_parquet_is_refused_with_its_place(workspace):
    path = workspace.folder / "a.parquet"
    pq.write_table(pa.table({"body": ["a", None, "b"], "text": [1, 2, 3]}), path)
    command = ("tokenize", path, "--output", "out.bin")
    assert re.search('a.parquet has no column of strings named "text". It has "body"', workspace.refusal(*command))
    assert "a.parquet, row 2" in workspace.refusal(*command, "--text-field=body")
    assert not list(workspace.folder.glob("out.bin*"))
    assert tokenize(workspace, path, "--text-field=body", "--skip-bad-documents") == [97, 256, 98, 256]
    path.write_bytes(path.read_bytes()[:-9])
    assert "cut short" in workspace.refusal(*command, "--text-field=body", "--skip-bad-documents")


def test_numpys_own_files_train_as_raw_ids_do(workspace, sizes):
    def losses(flags):
        return [row["loss"] for row in workspace.train(f"{sizes} --checkpoint.no_enable {flags}")]

    expected = losses("")
    for dtype, version in [("u1", (1, 0)), (">i2", (2, 0)), ("<u4", (3, 0)), ("<i8", (1, 0))]:
        with (workspace.folder / "tokens.npy").open("wb") as file:
            np.lib.format.write_array(file, workspace.tokens.astype(dtype).reshape(3, -1), version)
        assert losses("--training.dataset_path=tokens.npy") == expected
