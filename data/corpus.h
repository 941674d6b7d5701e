#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "data/sample_order.h"
#include "data/token_file.h"
#include "data/tokenizer.h"

namespace meshtrain::data {

/// Whether a path names token ids, not text.
bool is_token_file(const io::Path& path);

struct CorpusSettings {
  io::Path path;
  TokenWidth width = TokenWidth::kAuto;
  int64_t vocab_size = 0;
  int64_t seq_len = 0;
  std::optional<uint64_t> shuffle_seed;
  // For text only.
  TokenizerFiles tokenizer;
  std::string tokenizer_origin;
  io::Path cache_folder;  ///< Text is tokenized once, into here, by whichever process comes first.
};

/// A stream of tokens, cut into samples of `seq_len + 1` that overlap by one.
class Corpus {
 public:
  explicit Corpus(const CorpusSettings& settings);

  [[nodiscard]] int64_t tokens() const { return file_.size(); }
  [[nodiscard]] int64_t samples() const { return (tokens() - 1) / seq_len_; }
  /// How it is read, for the log.
  [[nodiscard]] const std::string& format() const { return format_; }
  /// The sample that comes at `position` of the whole run.
  void read(int64_t position, std::span<int64_t> into) const;

 private:
  TokenFile open(const CorpusSettings& settings);

  std::string format_;
  TokenFile file_;
  int64_t seq_len_;
  SampleOrder order_;
};

}  // namespace meshtrain::data
