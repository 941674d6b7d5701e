#include "io/keys.h"

#include <algorithm>
#include <cmath>

#include "diagnostics/error.h"

namespace meshtrain::io {
namespace {

constexpr int64_t kLargestCount = int64_t{1} << 30;

/// A byte that is not UTF-8 is taken for Latin-1, since TOML has no way to hold it.
std::string toml_string(const std::string& text) {
  return concat('"', printable(replaced(replaced(text, "\\", "\\\\"), "\"", "\\\"")), '"');
}

std::string toml_name(const std::string& name) {
  const bool is_bare = !name.empty() && std::ranges::all_of(name, [](char letter) {
    return letter == '_' || (letter >= 'a' && letter <= 'z');
  });
  return is_bare ? name : toml_string(name);
}

std::optional<Value> accept_number(const Key& key, const Value& given) {
  const auto* integer = given.get_if<int64_t>();
  const auto* real = given.get_if<double>();
  if (integer == nullptr && real == nullptr) return std::nullopt;
  const double number = real != nullptr ? *real : static_cast<double>(*integer);
  const bool fits =
      (number >= key.lowest && number <= key.highest) || (key.takes_minus_one && number == -1);
  if (!fits) return std::nullopt;
  if (key.value.get_if<double>() != nullptr) return number;
  if (integer != nullptr) return *integer;
  if (number != std::trunc(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::optional<Value> accept_text(const Key& key, const Value& given) {
  const auto* string = given.get_if<std::string>();
  if (string == nullptr && given.get_if<int64_t>() == nullptr && !given.is_unset())
    return std::nullopt;
  const std::string text = string != nullptr ? *string : given.to_toml();
  for (const std::string& choice : key.choices) {
    if (lowercase(choice) == lowercase(text)) return choice;
  }
  if (!key.choices.empty() || (key.is_required && text.empty())) return std::nullopt;
  return text;
}

std::string range_in_words(const Key& key) {
  std::vector<std::string> limits;
  if (key.lowest > Key().lowest) limits.push_back(concat("at least ", key.lowest));
  if (key.highest < Key().highest) limits.push_back(concat("at most ", key.highest));
  return join(limits, " and ");
}

template <class T>
T value_of(const Keys& keys, std::string_view name, const char* kind) {
  const Key* key = keys.find(name);
  if (key == nullptr) throw Error("the key ", name, " is read, but was never declared");
  const Value value = key->get();
  if (const T* typed = value.get_if<T>()) return *typed;
  throw Error("the key ", name, " is read as ", kind, ", but its default has another type");
}

template <class T>
void tie(Key& key, T& field) {
  key.value = field;
  key.read = [&field] { return Value(field); };
  key.write = [&field](const Value& value, const std::string& /*place*/) {
    field = std::get<T>(value);
  };
}

template <class T>
void tie(Key& key, std::optional<T>& field) {
  key.value = T();
  key.is_optional = true;
  key.read = [&field] { return field ? Value(*field) : Value(); };
  key.write = [&field](const Value& value, const std::string& /*place*/) {
    field = value.is_unset() ? std::nullopt : std::optional(std::get<T>(value));
  };
}

}  // namespace

std::string Value::to_toml() const {
  if (const auto* flag = get_if<bool>()) return *flag ? "true" : "false";
  if (const auto* integer = get_if<int64_t>()) return std::to_string(*integer);
  if (const auto* real = get_if<double>()) return exact(*real);
  if (const auto* text = get_if<std::string>()) return toml_string(*text);
  std::vector<std::string> items;
  if (const auto* list = get_if<List>()) {
    for (const Value& item : *list) items.push_back(item.to_toml());
    return "[" + join(items) + "]";
  }
  if (const auto* table = get_if<Table>()) {
    for (const auto& [name, item] : *table)
      items.push_back(toml_name(name) + " = " + item.to_toml());
    return "{" + join(items) + "}";
  }
  return "";
}

bool Value::operator==(const Value& other) const {
  return static_cast<const variant&>(*this) == static_cast<const variant&>(other);
}

std::string Value::shown() const { return is_unset() || *this == Value("") ? "unset" : to_toml(); }

std::vector<KeyDifference> differences(const Table& first, const Table& second) {
  const Values others(second.begin(), second.end());
  std::vector<KeyDifference> result;
  for (const auto& [name, value] : first) {
    const auto other = others.find(name);
    if (other == others.end() || other->second == value) continue;
    result.push_back({.key = name, .first = value.shown(), .second = other->second.shown()});
  }
  return result;
}

std::string section_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return std::string(name.substr(0, dot == std::string_view::npos ? 0 : dot));
}

std::string leaf_of(std::string_view name) { return std::string(name.substr(name.rfind('.') + 1)); }

std::optional<Value> Key::accept(const Value& given) const {
  if (given.is_unset() && is_optional) return given;
  if (value.get_if<std::string>() != nullptr) return accept_text(*this, given);
  if (value.get_if<int64_t>() != nullptr || value.get_if<double>() != nullptr)
    return accept_number(*this, given);
  if (given.index() == value.index()) return given;
  if (value.get_if<List>() == nullptr) return std::nullopt;
  if (given.get_if<int64_t>() != nullptr) return List{given};
  return given.is_unset() ? std::optional<Value>(List()) : std::nullopt;
}

void Key::set(const Value& given, const std::string& place, const std::string& spelling) {
  const std::optional<Value> accepted = accept(given);
  if (!accepted) {
    throw InputError(place, ": ", name, " is ", spelling.empty() ? given.to_toml() : spelling,
                     "; it must be ", expectation());
  }
  if (write) {
    write(*accepted, place);
  } else {
    value = *accepted;
  }
}

std::string Key::expectation() const {
  if (value.get_if<bool>() != nullptr) return "true or false";
  if (value.get_if<List>() != nullptr || value.get_if<Table>() != nullptr) return rule;
  if (!choices.empty()) return concat(choices.size() > 1 ? "one of " : "", join(choices));
  const char* number = value.get_if<int64_t>() != nullptr ? "a whole number" : "a number";
  const std::string limits = rule.empty() ? range_in_words(*this) : rule;
  return concat(value.get_if<std::string>() != nullptr ? "a string" : number,
                limits.empty() ? "" : ", ", limits);
}

Key any() { return {}; }
Key nonempty() { return {.rule = "not empty", .is_required = true}; }
Key at_least(int lowest) { return {.lowest = static_cast<double>(lowest)}; }
Key between(int64_t lowest, int64_t highest) {
  return {.lowest = static_cast<double>(lowest),
          .highest = static_cast<double>(highest),
          .rule = concat("from ", lowest, " to ", highest)};
}
Key count() { return {.lowest = 1, .highest = kLargestCount, .rule = "from 1 to 2^30"}; }
Key count_or_auto() {
  return {.lowest = 1,
          .highest = kLargestCount,
          .rule = "from 1 to 2^30, or -1",
          .takes_minus_one = true};
}
Key positive() { return {.lowest = std::numeric_limits<double>::min(), .rule = "above 0"}; }
Key positive_or_infinite() {
  return {.lowest = positive().lowest, .highest = INFINITY, .rule = "above 0"};
}
Key above_one() {
  return {.lowest = std::nextafter(1.0, 2.0), .highest = INFINITY, .rule = "above 1"};
}
Key below_one() {
  return {.lowest = 0, .highest = std::nextafter(1.0, 0.0), .rule = "at least 0 and below 1"};
}
Key one_of(std::vector<std::string> choices) { return {.choices = std::move(choices)}; }

bool Keys::flag(std::string_view name) const { return value_of<bool>(*this, name, "a flag"); }

int64_t Keys::integer(std::string_view name) const {
  return value_of<int64_t>(*this, name, "a whole number");
}

double Keys::real(std::string_view name) const {
  const Key* key = find(name);
  const bool is_integer = key != nullptr && key->value.get_if<int64_t>() != nullptr;
  return is_integer ? static_cast<double>(integer(name))
                    : value_of<double>(*this, name, "a number");
}

std::string Keys::text(std::string_view name) const {
  return value_of<std::string>(*this, name, "a string");
}

const Key* Keys::find(std::string_view name) const {
  const auto found = std::ranges::find(keys_, name, &Key::name);
  return found == keys_.end() ? nullptr : &*found;
}

Key* Keys::find(std::string_view name) {
  const auto found = std::ranges::find(keys_, name, &Key::name);
  return found == keys_.end() ? nullptr : &*found;
}

template <class T>
Key& Keys::bind(std::string name, T& field, Key rule, std::string help) {
  rule.name = std::move(name);
  rule.help = std::move(help);
  tie(rule, field);
  return add(std::move(rule));
}

template Key& Keys::bind(std::string, bool&, Key, std::string);
template Key& Keys::bind(std::string, int64_t&, Key, std::string);
template Key& Keys::bind(std::string, double&, Key, std::string);
template Key& Keys::bind(std::string, std::string&, Key, std::string);
template Key& Keys::bind(std::string, std::optional<bool>&, Key, std::string);
template Key& Keys::bind(std::string, std::optional<int64_t>&, Key, std::string);
template Key& Keys::bind(std::string, std::optional<double>&, Key, std::string);
template Key& Keys::bind(std::string, std::optional<std::string>&, Key, std::string);

Key& Keys::bind_override(const std::string& section, Key key, Values& given, Value fallback) {
  key.read = [&given, name = key.name, fallback = std::move(fallback)] {
    const auto found = given.find(name);
    return found == given.end() ? fallback : found->second;
  };
  key.write = [&given, name = key.name](const Value& value, const std::string& /*place*/) {
    given[name] = value;
    if (value.is_unset()) given.erase(name);
  };
  key.name = section + "." + key.name;
  key.is_optional = true;
  return add(std::move(key));
}

bool Keys::operator==(const Keys& other) const {
  return std::ranges::is_permutation(keys_, other.keys_, [](const Key& first, const Key& second) {
    return first.name == second.name && first.get() == second.get();
  });
}

std::vector<std::string> Keys::names() const {
  std::vector<std::string> all(keys_.size());
  std::ranges::transform(keys_, all.begin(), &Key::name);
  return all;
}

std::string Keys::table_rule() const {
  std::vector<std::string> others = names();
  others.pop_back();
  return concat("a list of tables with ", join(others), " and ", keys_.back().name);
}

Table Keys::to_table() const {
  Table table;
  for (const Key& key : keys_) {
    Value value = key.get();
    if (!value.is_unset() && value != Value("") && value != Value(Table()))
      table.emplace_back(key.name, std::move(value));
  }
  return table;
}

void Keys::set_table(const Value& table, const std::string& list, const std::string& list_place,
                     size_t index) {
  const auto* entries = table.get_if<Table>();
  if (entries == nullptr)
    throw InputError(list_place, ": ", list, " has ", table.to_toml(), "; it must be ",
                     table_rule());
  const std::string place = concat(list_place, ", table ", index + 1);
  for (const auto& [spelling, value] : *entries) {
    const std::string name = replaced(spelling, "-", "_");
    Key* key = find(name);
    if (key == nullptr) {
      const auto guess = nearest(name, names());
      throw InputError(place, ": unknown key ", name, " in ", list, ". ",
                       guess ? "Did you mean " + *guess + "?" : "Its keys are " + join(names()));
    }
    Key in_list = *key;
    in_list.name = concat(list, ".", name);
    in_list.set(value, place);
    key->is_required = false;
  }
  const auto missing = std::ranges::find_if(keys_, &Key::is_required);
  if (missing != keys_.end())
    throw InputError(place, ": a table of ", list, " has no ", missing->name);
}

}  // namespace meshtrain::io
