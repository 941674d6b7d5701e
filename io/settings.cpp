#include "io/settings.h"

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::io {
namespace {

template <class T>
const T& value_of(const Settings& settings, std::string_view name, const char* kind) {
  const Setting* setting = settings.find(name);
  if (setting == nullptr) throw Error("the key ", name, " is read, but was never declared");
  const T* value = std::get_if<T>(&setting->value);
  if (value == nullptr) {
    throw Error("the key ", name, " is read as ", kind, ", but its default has another type");
  }
  return *value;
}

}  // namespace

const Setting* Settings::find(std::string_view name) const {
  const auto found = std::ranges::find(settings_, name, &Setting::name);
  return found == settings_.end() ? nullptr : &*found;
}

bool Settings::flag(std::string_view name) const { return value_of<bool>(*this, name, "a flag"); }

int64_t Settings::integer(std::string_view name) const {
  return value_of<int64_t>(*this, name, "a whole number");
}

double Settings::real(std::string_view name) const {
  const Setting* setting = find(name);
  const bool is_whole = setting != nullptr && std::holds_alternative<int64_t>(setting->value);
  return is_whole ? static_cast<double>(integer(name)) : value_of<double>(*this, name, "a number");
}

const std::string& Settings::text(std::string_view name) const {
  return value_of<std::string>(*this, name, "a string");
}

}  // namespace meshtrain::io
