#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

// Parsing of untrusted JSON, with the checks that nlohmann::json leaves out.
namespace meshtrain::io {

using Json = nlohmann::json;

/// Parses `text`, or throws an Error to which the caller should add the file's name. Deep nesting
/// is rejected, since copying, comparing and printing a value all recurse and could overflow the
/// stack.
Json parse_json(std::string_view text);
/// Like `parse_json`, but returns JSON null instead of throwing.
Json parse_json_or_null(std::string_view text);

/// Returns `value` as an integer. Throws Error for anything else, including a fraction or a number
/// outside int64_t, which nlohmann::json would silently cast.
int64_t whole_number(const Json& value);
std::vector<int64_t> whole_numbers(const Json& list);

}  // namespace meshtrain::io
