#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"

// The readers of users' files, as the fuzzer and the replay of its finds call them.
namespace meshtrain::test {

struct Parser {
  /// Lays `input` out in `folder` and reads it. A line `@@ NAME` starts each of its files.
  /// Whatever the input, it must return or throw an InputError.
  void feed(std::string_view input, const io::Path& folder) const;

  std::string name;
  std::vector<std::string> file_names;
  /// Also uses what it has read, as the program would.
  void (*read)(const io::Path& folder);
};

std::vector<Parser> parsers();

}  // namespace meshtrain::test
