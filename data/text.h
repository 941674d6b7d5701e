#pragma once

#include <string_view>

#include "data/token_file.h"
#include "data/tokenizer.h"

namespace meshtrain::data {

/// The length of the longest prefix that is well-formed UTF-8.
size_t valid_utf8_length(std::string_view text);

/// The narrower width that holds all ids of the tokenizer.
TokenWidth width_for(const Tokenizer& tokenizer);

/// Writes a UTF-8 file, as one document, to a raw token file. A byte-order mark is dropped. If it
/// fails, there is no output.
void tokenize_text_file(const io::Path& input, const Tokenizer& tokenizer, const io::Path& output);

}  // namespace meshtrain::data
