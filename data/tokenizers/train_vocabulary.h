#pragma once

#include "data/documents/documents.h"
#include "data/tokenizers/tokenizer.h"

namespace meshtrain::data {

/// A sentencepiece BPE model of `size` tokens, from lines spread evenly over the documents. It
/// keeps white space and falls back to bytes, so no text is lost.
TokenizerFiles train_vocabulary(const std::vector<io::Path>& files, const DocumentOptions& options,
                                int size);

}  // namespace meshtrain::data
