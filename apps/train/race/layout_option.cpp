#include "apps/train/race/layout_option.h"

#include <algorithm>

#include "diagnostics/error.h"
#include "io/hash.h"

namespace meshtrain::app {
namespace {

std::string without_outer_spaces(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  return first == std::string::npos ? ""
                                    : text.substr(first, text.find_last_not_of(' ') + 1 - first);
}

/// Splits at the commas outside of quotes and brackets. A quote opens only at the start of a value
/// or in a list, so that an apostrophe in a word stays one.
std::vector<std::string> items_of_layout(const std::string& text) {
  std::vector<std::string> items{""};
  char quote = 0;
  int depth = 0;
  bool is_escaped = false;
  for (const char one : text) {
    const bool starts_value = without_outer_spaces(items.back()).ends_with('=');
    if (quote != 0) {
      if (one == quote && !is_escaped) quote = 0;
      is_escaped = depth > 0 && quote == '"' && one == '\\' && !is_escaped;
    } else if ((one == '"' || one == '\'') && (starts_value || depth > 0)) {
      quote = one;
    } else if (one == '[' && (starts_value || depth > 0)) {
      ++depth;
    } else if (one == ']' && depth > 0) {
      --depth;
    } else if (one == ',' && depth == 0) {
      items.emplace_back();
      continue;
    }
    items.back() += one;
  }
  if (quote == 0 && depth == 0) return items;
  throw InputError("--layout has a ", quote == 0 ? "bracket" : "quote",
                   " that is not closed, in the value of ",
                   items.back().substr(0, items.back().find('=')));
}

job::Override key_of_layout(const std::string& item) {
  const size_t equals = item.find('=');
  std::string key = without_outer_spaces(item.substr(0, equals));
  if (key.starts_with("--")) key.erase(0, 2);
  std::ranges::replace(key, '-', '_');
  if (key.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.") != std::string::npos)
    throw InputError("--layout has an item that is neither a degree nor a section.key=value");
  if (equals == std::string::npos)
    throw InputError("in --layout, ", key, " needs a value, as in ", key, "=VALUE");
  if (key.starts_with("parallelism.") && key.ends_with("_degree"))
    throw InputError("in --layout, give ", key, " by its short name, as in fsdp=2,tp=2");
  if (key == "job.dump_folder" || key == "checkpoint.enable" || key == "metrics.log_freq")
    throw InputError("a --layout cannot have its own ", key, ", since compare sets that");
  std::string value = without_outer_spaces(item.substr(equals + 1));
  if (value.size() > 1 && value.front() == '\'' && value.back() == '\'')
    value = value.substr(1, value.size() - 2);
  return {.key = key, .value = value};
}

std::string short_hash_of(const std::string& text) {
  return io::to_hex(io::hash(text)).substr(0, 8);
}

}  // namespace

LayoutOption LayoutOption::parse(const std::string& text) {
  LayoutOption option;
  std::vector<std::string> degrees;
  for (const std::string& item : items_of_layout(text)) {
    if (item.find('.') >= item.find('=')) {
      degrees.push_back(item);
      continue;
    }
    const job::Override own = key_of_layout(item);
    if (option.sets(own.key)) throw InputError("a --layout sets ", own.key, " twice");
    option.keys.push_back(own);
  }
  if (degrees.empty()) throw InputError("a --layout must name a degree. fsdp=1 is a single rank");
  option.layout = job::Layout::parse(join(degrees, ","));
  return option;
}

std::string LayoutOption::folder_name() const {
  constexpr size_t kLongestName = 200;
  std::string name = layout.world_size() == 1 ? "one-rank" : layout.describe();
  for (const auto& [key, value] : keys) {
    const bool is_plain = !first_match(value, "^[A-Za-z0-9_.+-]{1,24}$").empty();
    name += concat(",", key, "=", is_plain ? value : short_hash_of(value));
  }
  if (name.size() <= kLongestName) return name;
  return concat(name.substr(0, kLongestName), "-", short_hash_of(name));
}

bool LayoutOption::sets(const std::string& key) const {
  return std::ranges::count(keys, key, &job::Override::key) > 0;
}

}  // namespace meshtrain::app
