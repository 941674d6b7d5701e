#pragma once

#include <string_view>

namespace meshtrain::data {

/// The length of the longest prefix that is well-formed UTF-8.
size_t valid_utf8_length(std::string_view text);

/// All of a text of at most `most` bytes. A longer one is cut where tokenizers end a token anyway:
/// between two words, else between two lines, and only else between any two characters.
std::string_view first_piece(std::string_view text, size_t most);

std::string_view last_characters(std::string_view text, int count);

}  // namespace meshtrain::data
