#pragma once

#include "data/tokenize.h"

namespace meshtrain::data {

/// Under MESHTRAIN_CACHE or the user's cache folder. Nothing if that cannot be written to.
std::optional<io::Path> usual_token_cache();

struct CachedTokens {
  io::Path path;
  TokenDescription description;
};

/// A token file in `cache` that is named after the documents and the tokenizer's files. The first
/// process to ask makes it, and others wait for that.
CachedTokens tokenize_once(const std::vector<io::Path>& files, const DocumentOptions& options,
                           const TokenizerFiles& tokenizer_files, const Tokenizer& tokenizer,
                           int threads, const io::Path& cache);

}  // namespace meshtrain::data
