#include "data/tokenizers/byte_level.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>

namespace meshtrain::data {
namespace {

using Words = std::vector<std::string_view>;

std::string in_form(std::string_view text, NormalForm form) {
  const bool composed = form == NormalForm::kNfc || form == NormalForm::kNfkc;
  const bool compatible = form == NormalForm::kNfkc || form == NormalForm::kNfkd;
  const int options = UTF8PROC_STABLE | (composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (compatible ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* mapped = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &mapped, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(mapped, std::free);
  if (size < 0) throw Error("cannot normalize text: ", utf8proc_errmsg(size));
  return {reinterpret_cast<const char*>(mapped), static_cast<size_t>(size)};
}

/// The state of one call of `encode`.
class Encoding {
 public:
  Encoding(const ByteLevelParts& parts, std::vector<int>& ids) : parts_(&parts), ids_(&ids) {}

  void add_text(std::string_view text) {
    around(parts_->added_to_raw_text, text, [&](std::string_view raw) {
      around(parts_->added_to_normal_text, normalize(raw, parts_->normal_forms),
             [&](std::string_view normal) { add_normal_text(normal); });
    });
  }

 private:
  template <class AddBetween>
  void around(const AddedTokens& tokens, std::string_view text, const AddBetween& add_between) {
    while (const auto match = tokens.find(text)) {
      if (match->begin > 0) add_between(text.substr(0, match->begin));
      ids_->push_back(match->id);
      text.remove_prefix(match->end);
    }
    if (!text.empty()) add_between(text);
  }

  void add_normal_text(std::string_view text) {
    Words pieces{text};
    for (const Pattern& pattern : parts_->splits) {
      for (const std::string_view piece : std::exchange(pieces, {})) pattern.split(piece, pieces);
    }
    for (const std::string_view piece : pieces) {
      if (parts_->adds_prefix_space && !piece.starts_with(' ')) {
        add_piece(" " + std::string(piece));
      } else {
        add_piece(piece);
      }
    }
  }

  void add_piece(std::string_view piece) {
    if (!parts_->last_split) {
      add_word(piece);
      return;
    }
    words_.clear();
    parts_->last_split->split(piece, words_);
    for (const std::string_view word : words_) add_word(word);
  }

  void add_word(std::string_view word) {
    if (!parts_->whole_words.empty()) {
      if (const auto found = parts_->whole_words.find(std::string(word));
          found != parts_->whole_words.end()) {
        ids_->push_back(found->second);
        return;
      }
    }
    symbols_.clear();
    for (const char byte : word) {
      if (const auto id = parts_->id_of_byte[static_cast<unsigned char>(byte)]) {
        symbols_.push_back(*id);
      }
    }
    parts_->merges.apply(symbols_, scratch_);
    ids_->insert(ids_->end(), symbols_.begin(), symbols_.end());
  }

  const ByteLevelParts* parts_;
  std::vector<int>* ids_;
  Words words_;
  std::vector<int> symbols_;
  Merges::Scratch scratch_;
};

class ByteLevelTokenizer final : public Tokenizer {
 public:
  explicit ByteLevelTokenizer(ByteLevelParts parts) : parts_(std::move(parts)) {}

  [[nodiscard]] std::string kind() const override { return "byte-level BPE"; }
  [[nodiscard]] int64_t vocab_size() const override { return parts_.vocab_size; }
  [[nodiscard]] std::optional<int64_t> bos_id() const override { return parts_.bos_id; }
  [[nodiscard]] std::optional<int64_t> eos_id() const override { return parts_.eos_id; }

  [[nodiscard]] std::vector<int> encode(std::string_view text) const override {
    std::vector<int> ids;
    Encoding(parts_, ids).add_text(text);
    return ids;
  }

  [[nodiscard]] std::string decode(const std::vector<int>& ids) const override {
    std::string text;
    for (const int id : ids) {
      const auto found = parts_.text_of_id.find(id);
      if (found != parts_.text_of_id.end()) text += found->second;
    }
    return text;
  }

 private:
  ByteLevelParts parts_;
};

}  // namespace

// A byte that is printable in Latin-1 maps to itself. The others get code points from 256 up.
std::array<std::string, 256> byte_alphabet() {
  std::array<std::string, 256> alphabet;
  int next_free = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    const int point = printable ? byte : next_free++;
    const std::string two_bytes{static_cast<char>(0xC0 | (point >> 6)),
                                static_cast<char>(0x80 | (point & 0x3F))};
    alphabet.at(byte) = point < 128 ? std::string(1, static_cast<char>(point)) : two_bytes;
  }
  return alphabet;
}

void AddedTokens::add(const std::string& content, int id) {
  if (content.empty()) return;
  auto& tokens = by_first_byte_.at(static_cast<unsigned char>(content[0]));
  const auto shorter = std::ranges::find_if(
      tokens, [&](const auto& token) { return token.first.size() < content.size(); });
  tokens.emplace(shorter, content, id);
}

std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text) const {
  for (size_t begin = 0; begin < text.size(); ++begin) {
    for (const auto& [content, id] : by_first_byte_[static_cast<unsigned char>(text[begin])]) {
      if (text.substr(begin).starts_with(content)) {
        return Match{.begin = begin, .end = begin + content.size(), .id = id};
      }
    }
  }
  return std::nullopt;
}

std::string normalize(std::string_view text, const std::vector<NormalForm>& forms) {
  std::string result(text);
  if (forms.empty() || std::ranges::all_of(text, [](char byte) { return (byte & 0x80) == 0; })) {
    return result;
  }
  for (const NormalForm form : forms) result = in_form(result, form);
  return result;
}

std::unique_ptr<Tokenizer> make_byte_level_tokenizer(ByteLevelParts parts) {
  return std::make_unique<ByteLevelTokenizer>(std::move(parts));
}

}  // namespace meshtrain::data
