// What libFuzzer calls. scripts/fuzz.sh names the parser and a folder to work in.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>

#include "diagnostics/error.h"
#include "tests/fuzz/parsers.h"

namespace meshtrain::test {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) throw Error(name, " is not set. Use `make fuzz`");
  return value;
}

Parser chosen_parser() {
  const std::string name = variable("MESHTRAIN_FUZZ_PARSER");
  for (const Parser& parser : parsers()) {
    if (parser.name == name) return parser;
  }
  throw Error("there is no parser named ", name);
}

/// Changes to single bytes seldom turn a number into one at a limit, or into another type.
std::string with_an_odd_value(std::string text, unsigned seed) {
  constexpr std::array kValues{"0",
                               "-1",
                               "0.5",
                               "1e30",
                               "-1e300",
                               "1e-320",
                               "NaN",
                               "null",
                               "true",
                               "[]",
                               "{}",
                               "\"\"",
                               "[[1]]",
                               "65536",
                               "16777215",
                               "2147483648",
                               "4294967296",
                               "1e15",
                               "4611686018427387904",
                               "9223372036854775807",
                               "-9223372036854775808",
                               "18446744073709551615"};
  std::minstd_rand random(seed);
  const size_t begin = text.find_first_of("0123456789\"", random() % (text.size() + 1));
  if (begin == std::string::npos) return text;
  const size_t end = text[begin] == '"' ? std::min(text.find('"', begin + 1), text.size()) + 1
                                        : text.find_first_not_of("0123456789.e", begin);
  return text.replace(begin, end - begin, kValues.at(random() % kValues.size()));
}

}  // namespace
}  // namespace meshtrain::test

// NOLINTBEGIN(readability-identifier-naming): libFuzzer chose the names
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t largest);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t largest,
                                          unsigned seed) {
  if (seed % 3 != 0) return LLVMFuzzerMutate(data, size, largest);
  const std::string text = meshtrain::test::with_an_odd_value({data, data + size}, seed);
  return text.copy(reinterpret_cast<char*>(data), largest);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace meshtrain;
  static const test::Parser parser = test::chosen_parser();
  static const io::Path folder = test::variable("MESHTRAIN_FUZZ_FOLDER");
  try {
    parser.feed({reinterpret_cast<const char*>(data), size}, folder);
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
