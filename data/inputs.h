#pragma once

#include <string>
#include <vector>

#include "io/file.h"

namespace meshtrain::data {

/// The files that a file's name, a folder or a glob stands for, sorted by path. It may find none.
/// Folders are searched to any depth, but for what is `excluded` and for what comes with data
/// without being data: hidden files, a README, a licence, indexes and descriptions.
std::vector<io::Path> find_inputs(const std::string& pattern,
                                  const std::vector<io::Path>& excluded = {});

}  // namespace meshtrain::data
