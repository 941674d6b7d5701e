#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace meshtrain::data {

/// A regular expression of a tokenizer.json, which cuts text into words. Threads may share one.
class Pattern {
 public:
  /// Oniguruma's syntax. Throws UnsupportedTokenizer where PCRE2 would read that otherwise.
  explicit Pattern(const std::string& expression, bool keeps_gaps = true);
  static std::string literal(std::string_view text);

  /// Appends the matches, and what lies between them if that is kept. `text` is valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& words) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
  bool keeps_gaps_;
};

}  // namespace meshtrain::data
