#pragma once

#include <optional>
#include <string>

#include "diagnostics/error.h"
#include "io/json.h"

namespace meshtrain::models {

/// Reads the fields of one object, where null means the same as absent.
class Fields {
 public:
  using Json = io::Json;

  Fields(Json object, std::string origin) : object_(std::move(object)), origin_(std::move(origin)) {
    if (!object_.is_object()) throw InputError(origin_, " does not hold a JSON object");
  }

  [[nodiscard]] Json raw(const char* key) const { return object_.value(key, Json()); }
  [[nodiscard]] bool has(const char* key) const { return !raw(key).is_null(); }
  [[nodiscard]] Fields child(const char* key) const {
    if (has(key) && !object_[key].is_object()) refuse(key, "an object");
    return {has(key) ? object_[key] : Json::object(), origin_};
  }
  /// A key that is absent takes its default. One that is null stays null.
  [[nodiscard]] Fields with_defaults(Json defaults) const {
    defaults.update(object_);
    return {std::move(defaults), origin_};
  }

  template <class T>
  [[nodiscard]] T get(const char* key, std::optional<T> fallback = std::nullopt) const {
    if (!has(key)) {
      if (fallback) return *fallback;
      throw InputError(origin_, " has no \"", key, "\"");
    }
    const Json& value = object_[key];
    if constexpr (std::is_same_v<T, bool>) {
      if (!value.is_boolean()) refuse(key, "true or false");
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (!value.is_string()) refuse(key, "a string");
    } else if (!value.is_number() || value <= 0 || value > 1e15) {
      refuse(key, "a positive number");
    } else if (std::is_integral_v<T> && value != value.get<int64_t>()) {
      refuse(key, "a whole number");
    }
    return value.get<T>();
  }
  /// A number that is 0 if it is absent.
  template <class T>
  [[nodiscard]] T get_or_zero(const char* key) const {
    return raw(key) == 0 ? 0 : get<T>(key, 0);
  }

  void expect(const char* key, const Json& supported) const {
    if (has(key) && object_[key] != supported) refuse(key, supported.dump());
  }

  [[noreturn]] void refuse(const char* key, const std::string& supported) const {
    throw InputError(origin_, ": \"", key, "\" is ", raw(key).dump(), "; meshtrain needs ",
                     supported);
  }

 private:
  Json object_;
  std::string origin_;
};

}  // namespace meshtrain::models
