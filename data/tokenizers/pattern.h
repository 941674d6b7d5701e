#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace meshtrain::data {

/// A pre-tokenizer regex from tokenizer.json, which splits text into words. It is thread-safe.
class Pattern {
 public:
  /// Compiles an expression in Oniguruma's syntax, which Hugging Face uses, with PCRE2. Throws
  /// UnsupportedTokenizer for constructs that the two interpret differently.
  explicit Pattern(const std::string& expression, bool keeps_gaps = true);
  /// Escapes `text` into an expression that matches it literally.
  static std::string literal(std::string_view text);

  /// Appends the matches to `words`, and the text between them too if `keeps_gaps` was set. `text`
  /// must be valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& words) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
  bool keeps_gaps_;
};

}  // namespace meshtrain::data
