#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

// The one way to declare config keys. Parsing, flags, range checks, --help and the saved config all
// follow from a declaration.
namespace meshtrain::io {

struct Value;
using List = std::vector<Value>;
using Table = std::vector<std::pair<std::string, Value>>;

/// A value as TOML has it. The empty one stands for a key that is unset.
struct Value : std::variant<std::monostate, bool, int64_t, double, std::string, List, Table> {
  using variant::variant;

  template <class T>
  [[nodiscard]] const T* get_if() const {
    return std::get_if<T>(this);
  }
  [[nodiscard]] bool is_unset() const { return index() == 0; }
  /// Spells the value as TOML does. An unset one is "".
  [[nodiscard]] std::string to_toml() const;
  /// Like `to_toml`, but an unset value and an empty string are "unset".
  [[nodiscard]] std::string shown() const;
  bool operator==(const Value& other) const;
};

/// The values of some keys, by the keys' names.
using Values = std::map<std::string, Value>;

/// A key that two configs set differently, with each value as `shown` spells it.
struct KeyDifference {
  std::string key;
  std::string first;
  std::string second;
};

/// Returns the keys that both tables have, with different values.
std::vector<KeyDifference> differences(const Table& first, const Table& second);

/// Returns what a key's full name has before its last dot, as in "optimizer".
std::string section_of(std::string_view name);
/// Returns what it has after that dot, as in "lr".
std::string leaf_of(std::string_view name);

/// A config key. It holds its value itself, unless `Keys::bind` has tied it to a field.
struct Key {
  [[nodiscard]] Value get() const { return read ? read() : value; }
  /// Throws an InputError, which begins with `place`, if the key does not take the value. That
  /// error shows `spelling` for the value, if there is one.
  void set(const Value& given, const std::string& place, const std::string& spelling = "");
  /// Returns the value in the key's type and spelling, or nothing if the key does not take it.
  [[nodiscard]] std::optional<Value> accept(const Value& given) const;
  /// Says what the key takes, as in "a whole number, at least 1".
  [[nodiscard]] std::string expectation() const;

  std::string name;
  Value value;  ///< The default, where the key is declared. It gives the key its type.
  std::string help;
  // A number must lie in this range, both ends included.
  double lowest = std::numeric_limits<double>::lowest();
  double highest = std::numeric_limits<double>::max();
  std::vector<std::string> choices;  ///< A string must be one of these, in any letter case.
  std::string hf_name;               ///< What a model's key is called in config.json.
  bool sets_shape = false;           ///< Whether a model's key decides the shape of a tensor.

  std::string rule;  ///< Words for the range or the list, in place of those that follow from it.
  bool takes_minus_one = false;
  bool is_required = false;  ///< A required string is not empty, and a table must give the key.
  bool is_optional = false;  ///< An optional key may be unset.
  std::string owner;         ///< The family or optimizer that declares the key, if one does.

  std::function<Value()> read;
  /// Gets a value that `accept` has returned, and the place that it comes from.
  std::function<void(const Value&, const std::string&)> write;
};

// Each of these returns a key that has only its rule, for `Keys::bind`.

Key any();
Key nonempty();
Key at_least(int lowest);
Key between(int64_t lowest, int64_t highest);
/// A count is at most 2^30, so that the product of two fits in 64 bits.
Key count();
Key count_or_auto();
Key positive();
Key positive_or_infinite();
Key above_one();
Key below_one();
Key one_of(std::vector<std::string> choices);

/// A list of keys. A family or an optimizer lists its keys with their defaults, and reads them by
/// name. A struct of settings binds a key to each of its fields, in its function `declare`.
class Keys {
 public:
  Keys() = default;
  Keys(std::initializer_list<Key> keys) : keys_(keys) {}

  /// Returns the keys of a struct with a function `declare`. They refer to it.
  template <class Settings>
  static Keys of(Settings& settings) {
    Keys keys;
    settings.declare(keys);
    return keys;
  }

  // These throw if there is no such key, or if it has another type. `real` takes whole numbers too.

  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] int64_t integer(std::string_view name) const;
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] std::string text(std::string_view name) const;

  // These return null if there is no such key.

  [[nodiscard]] const Key* find(std::string_view name) const;
  [[nodiscard]] Key* find(std::string_view name);
  [[nodiscard]] std::vector<std::string> names() const;

  Key& add(Key key) { return keys_.emplace_back(std::move(key)); }

  /// Adds a key for a field, which is a bool, an int64_t, a double, a string, or an optional one of
  /// those. The field must outlive the key.
  template <class T>
  Key& bind(std::string name, T& field, Key rule, std::string help = "");

  /// The same for a field of an enum, whose values the config spells as `choices` do.
  template <class Enum>
  Key& bind_enum(std::string name, Enum& field,
                 std::initializer_list<std::pair<const char*, Enum>> choices, std::string help) {
    Key key{.name = std::move(name), .value = std::string(), .help = std::move(help)};
    const std::map<std::string, Enum> values(choices.begin(), choices.end());
    for (const auto& choice : choices) key.choices.emplace_back(choice.first);
    key.read = [&field, values] {
      for (const auto& [spelling, value] : values) {
        if (value == field) return Value(spelling);
      }
      return Value();
    };
    key.write = [&field, values](const Value& value, const std::string& /*place*/) {
      field = values.at(std::get<std::string>(value));
    };
    return add(std::move(key));
  }

  /// The same for a list of tables, each of which is a struct with a function `declare`.
  template <class Item>
  Key& bind_tables(const std::string& name, std::vector<Item>& items, const std::string& help) {
    Item sample;
    Key key{.name = name, .value = List(), .help = help, .rule = of(sample).table_rule()};
    key.read = [&items] {
      List tables;
      for (Item& item : items) tables.emplace_back(of(item).to_table());
      return Value(std::move(tables));
    };
    key.write = [&items, name](const Value& value, const std::string& place) {
      const List& tables = std::get<List>(value);
      items.assign(tables.size(), {});
      for (size_t i = 0; i < tables.size(); ++i) of(items[i]).set_table(tables[i], name, place, i);
    };
    return add(std::move(key));
  }

  /// Adds `key` to a section. A value that it is given goes into `given`, under the key's own name.
  /// Until then, and once it is unset again, the key reads as `fallback`.
  Key& bind_override(const std::string& section, Key key, Values& given, Value fallback);

  [[nodiscard]] auto begin() const { return keys_.begin(); }
  [[nodiscard]] auto end() const { return keys_.end(); }
  [[nodiscard]] auto begin() { return keys_.begin(); }
  [[nodiscard]] auto end() { return keys_.end(); }

  /// Two lists are equal if they have the same names with the same values, in any order.
  bool operator==(const Keys& other) const;

 private:
  [[nodiscard]] std::string table_rule() const;
  [[nodiscard]] Table to_table() const;
  void set_table(const Value& table, const std::string& list, const std::string& list_place,
                 size_t index);

  std::vector<Key> keys_;
};

}  // namespace meshtrain::io
