#include "data/utf8.h"

#include <algorithm>

namespace meshtrain::data {
namespace {

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }
bool is_letter(char byte) { return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z'); }
bool is_visible(char byte) { return static_cast<unsigned char>(byte) > ' '; }

/// The length of the character that `text` starts with, or 0 if it is malformed.
size_t character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  if (text.size() < length || !std::ranges::all_of(text.substr(1, length - 1), is_continuation)) {
    return 0;
  }
  const auto second = static_cast<unsigned char>(text[1]);
  const bool overlong = (lead == 0xE0 && second < 0xA0) || (lead == 0xF0 && second < 0x90);
  const bool no_character = (lead == 0xED && second > 0x9F) || (lead == 0xF4 && second > 0x8F);
  return overlong || no_character ? 0 : length;
}

bool is_between_words(std::string_view text, size_t end) {
  return text[end] == ' ' && is_letter(text[end - 1]);
}

/// Longer runs of white space are split by what follows them, so only a lone newline will do.
bool is_between_lines(std::string_view text, size_t end) {
  return text[end - 1] == '\n' && is_visible(text[end - 2]) && is_visible(text[end]);
}

bool is_before_space(std::string_view text, size_t end) {
  return !is_visible(text[end]) && is_visible(text[end - 1]);
}

bool is_between_characters(std::string_view text, size_t end) {
  return !is_continuation(text[end]);
}

}  // namespace

size_t valid_utf8_length(std::string_view text) {
  size_t offset = 0;
  while (offset < text.size()) {
    const size_t length = character_length(text.substr(offset));
    if (length == 0) break;
    offset += length;
  }
  return offset;
}

std::string_view first_piece(std::string_view text, size_t most) {
  if (text.size() <= most) return text;
  for (const auto suits :
       {is_between_words, is_between_lines, is_before_space, is_between_characters}) {
    for (size_t end = most; end > std::max<size_t>(1, most / 2); --end) {
      if (suits(text, end)) return text.substr(0, end);
    }
  }
  return text.substr(0, most);
}

std::string_view last_characters(std::string_view text, int count) {
  size_t begin = text.size();
  while (count > 0 && begin > 0) {
    if (!is_continuation(text[--begin])) --count;
  }
  return text.substr(begin);
}

}  // namespace meshtrain::data
