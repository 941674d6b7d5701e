#pragma once

#include "data/token_description.h"
#include "data/tokenizers/tokenizer.h"

namespace meshtrain::data {

/// Writes the documents' ids, each document between the tokenizer's start and end tokens, as a raw
/// token file with its description. The bytes do not depend on `threads`, and memory does not
/// depend on the input's size. If it fails, `output` is as it was.
TokenDescription tokenize(const std::vector<io::Path>& files, const DocumentOptions& options,
                          const Tokenizer& tokenizer, int threads, const io::Path& output);

}  // namespace meshtrain::data
