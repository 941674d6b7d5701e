#include <sentencepiece_trainer.h>

#include <numeric>

#include "data/corpus.h"
#include "data/text.h"
#include "diagnostics/text.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

using data::Corpus;
using data::TokenFile;
using data::TokenWidth;
using Ids = std::vector<int64_t>;

Ids sample_of(const Corpus& corpus, int64_t position, int64_t seq_len) {
  Ids ids(seq_len + 1);
  corpus.read(position, ids);
  return ids;
}

TEST(SampleOrder, EachEpochHoldsEachSampleOnceInAnOrderOfItsOwn) {
  for (const int64_t count : {1, 2, 3, 16, 17, 1000, 4097}) {
    const auto epoch = [&](uint64_t seed, int64_t number) {
      Ids order(count);
      for (int64_t i = 0; i < count; ++i)
        order[i] = data::SampleOrder(count, seed).sample_at((number * count) + i);
      return order;
    };
    Ids all(count);
    std::iota(all.begin(), all.end(), 0);
    for (const int64_t number : {0, 1, 1000})
      EXPECT_TRUE(std::ranges::is_permutation(epoch(0, number), all));
    if (count < 16) continue;
    EXPECT_NE(epoch(0, 0), all);
    EXPECT_NE(epoch(0, 0), epoch(0, 1));
    EXPECT_NE(epoch(0, 0), epoch(1, 0));
  }
}

// A checkpoint holds only a position, so the order is a part of its format.
TEST(SampleOrder, NeverChanges) {
  const data::SampleOrder order(1000, 7);
  EXPECT_EQ((Ids{order.sample_at(0), order.sample_at(1), order.sample_at(2500)}),
            (Ids{560, 817, 639}));
}

TEST(Corpus, UnshuffledSamplesOverlapByOneAndWrapAround) {
  const TempFolder folder;
  const Corpus corpus({.path = folder.write("a.BIN", bytes_of<uint16_t>({9, 1, 2, 3, 4, 5, 6, 7})),
                       .vocab_size = 10,
                       .seq_len = 3});
  EXPECT_EQ(corpus.samples(), 2);
  EXPECT_EQ(sample_of(corpus, 1, 3), (Ids{3, 4, 5, 6}));
  EXPECT_EQ(sample_of(corpus, 2, 3), (Ids{9, 1, 2, 3}));
  EXPECT_TRUE(refuses([&] { Corpus({.path = folder / "a.BIN", .vocab_size = 10, .seq_len = 8}); },
                      {"a.BIN", "8 tokens", "training.seq_len"}));
}

TEST(TokenFile, TakesItsWidthFromItsContentsOrItsDescription) {
  const TempFolder folder;
  const io::Path wide = folder.write("wide.bin", bytes_of<uint32_t>({5, 128255, 70000, 1}));
  const io::Path narrow = folder.write("narrow.bin", bytes_of<uint16_t>({5, 900, 7, 3}));
  const io::Path small = folder.write("small.bin", bytes_of<uint32_t>({5, 900, 7, 3}));
  Ids ids(4);
  TokenFile(wide, TokenWidth::kAuto, 128256).read(0, ids);
  EXPECT_EQ(ids, (Ids{5, 128255, 70000, 1}));
  EXPECT_EQ(TokenFile(narrow, TokenWidth::kAuto, 128256).width(), TokenWidth::kUint16);
  EXPECT_EQ(TokenFile(small, TokenWidth::kAuto, 1000).width(), TokenWidth::kUint32);
  EXPECT_EQ(TokenFile(small, TokenWidth::kUint16, 1000).size(), 8);
  const io::Path padded = folder.write("padded.bin", bytes_of<uint16_t>({5, 9, 0, 0, 0, 0, 0, 0}));
  EXPECT_EQ(TokenFile(padded, TokenWidth::kAuto, 1000).width(), TokenWidth::kUint16);
  io::replace_file(folder / "small.bin.json", R"({"dtype": "uint16"})");
  EXPECT_EQ(TokenFile(small, TokenWidth::kAuto, 1000).width(), TokenWidth::kUint16);
}

TEST(TokenFile, RefusesWhatItWouldMisread) {
  const TempFolder folder;
  const auto reading = [&](const std::string& bytes) {
    return [path = folder.write("t.bin", bytes)] {
      Ids ids(4);
      TokenFile(path, TokenWidth::kAuto, 1000).read(0, ids);
    };
  };
  EXPECT_TRUE(
      refuses(reading(bytes_of<uint16_t>({1, 2, 1000, 3})), {"t.bin", "id 1000", "offset 2"}));
  EXPECT_TRUE(refuses(reading(bytes_of<uint32_t>({1, 2, 3, 4, 5, 1001})),
                      {"t.bin", "uint32", "id 1001", "offset 5"}));
  EXPECT_TRUE(refuses(reading("odd"), {"t.bin", "cut short"}));
  EXPECT_TRUE(refuses(reading("\x93NUMPY.."), {"t.bin", "NumPy"}));
}

TEST(TokenFile, ReachesBeyondTwoToThe32Tokens) {
  const TempFolder folder;
  const int64_t tokens = 5'000'000'001;
  io::File::create(folder / "sparse.bin").write(2 * (tokens - 3), bytes_of<uint16_t>({7, 8, 9}));
  const Corpus corpus({.path = folder / "sparse.bin", .vocab_size = 10, .seq_len = 2});
  EXPECT_EQ(sample_of(corpus, corpus.samples() - 1, 2), (Ids{7, 8, 9}));
}

Corpus text_corpus(const TempFolder& folder, const std::string& text, int64_t seq_len,
                   data::TokenizerFiles tokenizer = data::byte_tokenizer_files(),
                   int64_t vocab_size = 300) {
  return Corpus({.path = folder.write("text.txt", text),
                 .vocab_size = vocab_size,
                 .seq_len = seq_len,
                 .tokenizer = std::move(tokenizer),
                 .tokenizer_origin = "the tokenizer",
                 .cache_folder = folder / "cache"});
}

TEST(Text, IsReadAsBytesWithoutItsByteOrderMark) {
  const TempFolder folder;
  EXPECT_EQ(sample_of(text_corpus(folder, "\xEF\xBB\xBFz\xC3\xA9\r\n", 5), 0, 5),
            (Ids{'z', 0xC3, 0xA9, '\r', '\n', 256}));
  EXPECT_EQ(sample_of(text_corpus(folder, "12345678", 2), 0, 2), (Ids{'1', '2', '3'}))
      << "the cache went stale";
}

TEST(Text, LongerThanAPieceKeepsEveryCharacter) {
  const TempFolder folder;
  std::string text;
  while (text.size() < 9'000'000) text += "\xE2\x82\xAC";
  EXPECT_EQ(text_corpus(folder, text, 1).tokens(), text.size() + 1);
}

TEST(Text, ThatCannotBeUsedIsRefusedAndLeavesNoTokens) {
  const TempFolder folder;
  for (const char* bad : {"\xE9 ", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82"}) {
    EXPECT_TRUE(refuses([&] { text_corpus(folder, concat("ab\nc", bad), 1); },
                        {"text.txt", "byte 4", "line 2"}));
  }
  EXPECT_TRUE(refuses([&] { text_corpus(folder, "\xFF\xFEhi", 1); }, {"UTF-16"}));
  EXPECT_TRUE(refuses([&] { text_corpus(folder, bytes_of<uint16_t>({7, 8, 9}), 1); }, {".bin"}));
  EXPECT_TRUE(refuses([&] { text_corpus(folder, "hi", 1, data::byte_tokenizer_files(), 256); },
                      {"vocab_size is 256", "257"}));
  EXPECT_TRUE(refuses([&] { text_corpus(folder, "hi", 1, {{"tokenizer.model", "junk"}}); },
                      {"not a sentencepiece model"}));
  EXPECT_TRUE(refuses([&] { text_corpus(folder, "hi", 1, {{"tokenizer.json", "{}"}}); },
                      {"no sentencepiece model"}));
  for (const auto& entry : std::filesystem::directory_iterator(folder / "cache")) {
    EXPECT_EQ(entry.path().filename(), "lock");
  }
}

TEST(Text, GoesThroughASentencePieceModel) {
  const TempFolder folder;
  std::string text;
  for (int i = 0; i < 300; ++i) text += concat("the square of ", i, " is ", i * i, "\n");
  const std::string arguments = concat("--input=", folder.write("train.txt", text).string(),
                                       " --model_prefix=", (folder / "sp").string(),
                                       " --vocab_size=60 --model_type=bpe --minloglevel=2");
  ASSERT_TRUE(sentencepiece::SentencePieceTrainer::Train(arguments).ok());
  const data::TokenizerFiles files = data::read_tokenizer_files(folder / "sp.model");
  const auto tokenizer = data::Tokenizer::load(files, "sp.model");
  const std::vector<int> pieces = tokenizer->encode("the square of 12");
  EXPECT_LT(pieces.size(), 8);
  EXPECT_EQ(tokenizer->decode(pieces), "the square of 12");
  Ids expected{1};
  expected.insert(expected.end(), pieces.begin(), pieces.end());
  expected.push_back(2);
  const int64_t seq_len = std::ssize(expected) - 1;
  EXPECT_EQ(sample_of(text_corpus(folder, "the square of 12", seq_len, files), 0, seq_len),
            expected);
}

}  // namespace
}  // namespace meshtrain::test
