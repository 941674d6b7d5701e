#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

// JSON from a user's file, which the library by itself would trust too far.
namespace meshtrain::io {

using Json = nlohmann::json;

/// Throws an Error that says what is wrong, but not in which file. Deep nesting is refused, since
/// copying, comparing and printing a value all recurse.
Json parse_json(std::string_view text);
/// Null in place of that Error.
Json parse_json_or_null(std::string_view text);

/// Throws an Error for a fraction or a number beyond the type, which the library would cast.
int64_t whole_number(const Json& value);
std::vector<int64_t> whole_numbers(const Json& list);

}  // namespace meshtrain::io
