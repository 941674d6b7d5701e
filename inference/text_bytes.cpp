#include "inference/text_bytes.h"

#include <set>

namespace meshtrain::inference {

int64_t target_bytes(const data::Corpus& corpus, int64_t samples, int64_t seq_len,
                     const data::Tokenizer& tokenizer) {
  std::vector<int64_t> uses(tokenizer.vocab_size());
  std::vector<int64_t> ids(seq_len + 1);
  for (int64_t sample = 0; sample < samples; ++sample) {
    corpus.read(sample, ids);
    for (const int64_t id : std::span(ids).subspan(1)) {
      if (id >= 0 && id < std::ssize(uses)) ++uses[id];
    }
  }
  std::set<std::optional<int64_t>> special{tokenizer.bos_id(), tokenizer.eos_id()};
  for (const data::AddedToken& token : tokenizer.added_tokens()) {
    if (token.special) special.insert(token.id);
  }
  // Decoding drops the space at the start of a text, so each token follows another.
  std::vector<int> pair = tokenizer.encode("a");
  const size_t before = tokenizer.decode(pair).size();
  pair.push_back(0);
  int64_t bytes = 0;
  for (int id = 0; id < std::ssize(uses); ++id) {
    if (uses[id] == 0 || special.contains(id)) continue;
    pair.back() = id;
    const std::string text = tokenizer.decode(pair).substr(before);
    // sentencepiece gives U+FFFD for one byte of a longer character.
    const bool is_one_byte = text == "\xEF\xBF\xBD" && tokenizer.encode(text).back() != id;
    bytes += uses[id] * (is_one_byte ? 1 : std::ssize(text));
  }
  return bytes;
}

}  // namespace meshtrain::inference
