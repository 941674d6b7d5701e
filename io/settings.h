#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace meshtrain::io {

/// A config key that a model family or an optimizer adds. Its type is that of its value.
struct Setting {
  using Value = std::variant<bool, int64_t, double, std::string>;

  bool operator==(const Setting& other) const { return name == other.name && value == other.value; }

  std::string name;
  Value value;  ///< where the key is declared, its default
  std::string help;
  // The range of a number, both ends included.
  double lowest = std::numeric_limits<double>::lowest();
  double highest = std::numeric_limits<double>::max();
};

/// A list of such keys, with their values.
class Settings {
 public:
  constexpr Settings() = default;
  Settings(std::initializer_list<Setting> settings) : settings_(settings) {}

  // These throw if there is no such key, or if it has another type. `real` takes whole numbers too.

  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] int64_t integer(std::string_view name) const;
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] const std::string& text(std::string_view name) const;

  /// Null if there is no such key.
  [[nodiscard]] const Setting* find(std::string_view name) const;
  void add(Setting setting) { settings_.push_back(std::move(setting)); }
  [[nodiscard]] auto begin() const { return settings_.begin(); }
  [[nodiscard]] auto end() const { return settings_.end(); }

  bool operator==(const Settings&) const = default;

 private:
  std::vector<Setting> settings_;
};

}  // namespace meshtrain::io
