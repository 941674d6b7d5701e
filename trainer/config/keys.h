#pragma once

#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// A value as the user gave it. The empty one unsets a key.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string, Config::Sources>;

/// As TOML.
std::string format_value(const Value& value);

/// The values that a key takes, beyond what its type says.
struct Rule {
  std::string description;
  double lowest = std::numeric_limits<double>::lowest();
  double highest = std::numeric_limits<double>::max();
  bool or_minus_one = false;
  bool nonempty = false;
  std::vector<std::string> choices;  ///< in any letter case
};

/// One key of one Config.
struct Key {
  [[nodiscard]] std::string full_name() const { return section + "." + name; }
  [[nodiscard]] bool is_boolean() const;
  [[nodiscard]] bool is_text() const { return std::holds_alternative<std::string*>(field); }
  [[nodiscard]] bool is_sources() const { return std::holds_alternative<Config::Sources*>(field); }
  /// As in "a whole number, at least 1".
  [[nodiscard]] std::string expectation() const;
  [[nodiscard]] Value get() const;
  /// False, with nothing changed, if the value does not fit.
  [[nodiscard]] bool set(const Value& value) const;

  std::string section;
  std::string name;
  Rule rule;
  std::string help;
  std::variant<bool*, int64_t*, double*, std::string*, Config::MaybeBool*, Config::MaybeInt*,
               Config::MaybeReal*, Config::Sources*>
      field;
};

/// In the order of their declaration.
std::vector<Key> keys_of(Config& config);
/// Those of one table in the list named `list`.
std::vector<Key> keys_of(Config::Source& source, const std::string& list);

}  // namespace meshtrain::trainer
