#pragma once

#include <string>
#include <vector>

#include "io/file.h"

namespace meshtrain::data {

/// Expands a file name, folder or glob into a sorted list of files, which may be empty. Folders are
/// searched recursively, skipping `excluded` and files that are not data: hidden files, READMEs,
/// licences, indexes and metadata.
std::vector<io::Path> find_inputs(const std::string& pattern,
                                  const std::vector<io::Path>& excluded = {});

}  // namespace meshtrain::data
