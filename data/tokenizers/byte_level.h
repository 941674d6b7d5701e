#pragma once

#include <array>
#include <unordered_map>

#include "data/tokenizers/bpe.h"
#include "data/tokenizers/pattern.h"
#include "data/tokenizers/tokenizer.h"

namespace meshtrain::data {

/// Returns the printable character, in UTF-8, that stands for each byte in a byte-level vocabulary
/// (GPT-2's byte-to-Unicode map, Radford et al. 2019).
std::array<std::string, 256> byte_alphabet();

enum class NormalForm : uint8_t { kNfc, kNfd, kNfkc, kNfkd };

/// A tokenizer's added tokens: strings that become one token wherever they occur, bypassing BPE.
/// The leftmost match wins, and then the longest.
class AddedTokens {
 public:
  /// The byte range and id of an added token found in a text.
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

/// The stages of a byte-level BPE tokenizer, in the order in which they apply: added tokens,
/// normalizer, pre-tokenizer and BPE merges.
struct ByteLevelParts {
  AddedTokens added_to_raw_text;
  std::vector<NormalForm> normal_forms;
  AddedTokens added_to_normal_text;
  std::vector<Pattern> splits;
  bool adds_prefix_space = false;
  std::optional<Pattern> last_split;
  /// Words that map straight to an id without BPE merges (tokenizer.json's `ignore_merges`).
  std::unordered_map<std::string, int> whole_words;
  /// A byte without an id is dropped, as Hugging Face's library does.
  std::array<std::optional<int>, 256> id_of_byte;
  Merges merges;

  /// What each id decodes to; empty for special tokens. It is a map so that one very large id does
  /// not cost a large table.
  std::unordered_map<int, std::string> text_of_id;
  int64_t vocab_size = 0;
  std::optional<int64_t> bos_id;
  std::optional<int64_t> eos_id;
};

std::string normalize(std::string_view text, const std::vector<NormalForm>& forms);

std::unique_ptr<Tokenizer> make_byte_level_tokenizer(ByteLevelParts parts);
/// Parses tokenizer.json, and the config files beside it that name the EOS token.
ByteLevelParts parse_tokenizer_json(const TokenizerFiles& files, const std::string& origin);

}  // namespace meshtrain::data
