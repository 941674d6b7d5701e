#pragma once

#include "data/token_description.h"
#include "data/tokenizers/tokenizer.h"

namespace meshtrain::data {

/// Tokenizes the documents into a raw token file and its sidecar, with the tokenizer's BOS and EOS
/// around each document. The output does not depend on `threads`, and memory use does not grow with
/// the input. On failure, `output` is left as it was.
TokenDescription tokenize(const std::vector<io::Path>& files, const DocumentOptions& options,
                          const Tokenizer& tokenizer, int threads, const io::Path& output);

}  // namespace meshtrain::data
