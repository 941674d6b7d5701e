#pragma once

#include <array>
#include <unordered_map>

#include "data/tokenizers/bpe.h"
#include "data/tokenizers/pattern.h"
#include "data/tokenizers/tokenizer.h"

namespace meshtrain::data {

/// How a byte-level vocabulary spells each byte, as a printable character in UTF-8.
std::array<std::string, 256> byte_alphabet();

enum class NormalForm : uint8_t { kNfc, kNfd, kNfkc, kNfkd };

/// Strings that become one token wherever they stand. The leftmost wins, and then the longest.
class AddedTokens {
 public:
  struct Match {
    size_t begin;
    size_t end;
    int id;
  };

  void add(const std::string& content, int id);
  [[nodiscard]] std::optional<Match> find(std::string_view text) const;

 private:
  std::array<std::vector<std::pair<std::string, int>>, 256> by_first_byte_;
};

/// A byte-level BPE tokenizer's parts, in the order in which text meets them.
struct ByteLevelParts {
  AddedTokens added_to_raw_text;
  std::vector<NormalForm> normal_forms;
  AddedTokens added_to_normal_text;
  std::vector<Pattern> splits;
  bool adds_prefix_space = false;
  std::optional<Pattern> last_split;
  /// If this has a word, its id is taken without merging.
  std::unordered_map<std::string, int> whole_words;
  /// A byte without an id is dropped, as Hugging Face's library does.
  std::array<std::optional<int>, 256> id_of_byte;
  Merges merges;

  /// Empty for special tokens. A map, so that one large id takes no more memory than a small one.
  std::unordered_map<int, std::string> text_of_id;
  int64_t vocab_size = 0;
  std::optional<int64_t> bos_id;
  std::optional<int64_t> eos_id;
};

std::string normalize(std::string_view text, const std::vector<NormalForm>& forms);

std::unique_ptr<Tokenizer> make_byte_level_tokenizer(ByteLevelParts parts);
/// From tokenizer.json, and the files beside it that name the end token.
ByteLevelParts parse_tokenizer_json(const TokenizerFiles& files, const std::string& origin);

}  // namespace meshtrain::data
