#include "io/json.h"

#include <cmath>

#include "diagnostics/error.h"

namespace meshtrain::io {
namespace {

/// Limits nesting in a scan of its own, since a parser callback makes parsing take quadratic time.
void check_depth(std::string_view text) {
  constexpr int kDeepest = 100;
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
    if (depth > kDeepest) throw Error("it is nested more than ", kDeepest, " levels deep");
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  check_depth(text);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    throw Error(error.what());
  }
}

Json parse_json_or_null(std::string_view text) {
  try {
    return parse_json(text);
  } catch (const Error&) {
    return nullptr;
  }
}

int64_t whole_number(const Json& value) {
  const double real = value.is_number() ? value.get<double>() : NAN;
  if (real != std::trunc(real) || std::abs(real) >= 0x1p63) {
    throw Error(value.dump(), " is not a whole number of 64 bits");
  }
  return value.get<int64_t>();
}

std::vector<int64_t> whole_numbers(const Json& list) {
  if (!list.is_array()) throw Error(list.dump(), " is not a list");
  std::vector<int64_t> numbers;
  for (const Json& value : list) numbers.push_back(whole_number(value));
  return numbers;
}

}  // namespace meshtrain::io
