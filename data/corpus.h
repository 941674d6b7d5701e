#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/token_file.h"

namespace meshtrain::data {

/// Token files, end to end, as one stream that is cut into samples of `seq_len + 1` which overlap
/// by one.
class Corpus {
 public:
  Corpus(std::vector<TokenFile> files, int64_t seq_len);

  [[nodiscard]] int64_t tokens() const { return starts_.back(); }
  [[nodiscard]] int64_t samples() const { return (tokens() - 1) / seq_len_; }
  void read(int64_t sample, std::span<int64_t> into) const;
  /// A hash of the ids, whatever files hold them: of all in a small corpus, and of evenly spread
  /// runs in a large one. Reading them also brings most bad ids to light.
  [[nodiscard]] uint64_t fingerprint() const;

 private:
  void read_tokens(int64_t first, std::span<int64_t> into) const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> starts_{0};  ///< of each file, and then the end
  int64_t seq_len_;
};

}  // namespace meshtrain::data
