#pragma once

#include <array>
#include <optional>
#include <string>

#include "diagnostics/error.h"
#include "io/json.h"
#include "models/family.h"

namespace meshtrain::models {

/// Reads the fields of one object of a config.json, where null means the same as absent.
class HfFields {
 public:
  using Json = io::Json;

  HfFields(Json object, std::string origin)
      : object_(std::move(object)), origin_(std::move(origin)) {
    if (!object_.is_object()) throw InputError(origin_, " does not hold a JSON object");
  }

  [[nodiscard]] const Json& object() const { return object_; }
  [[nodiscard]] Json raw(const char* key) const { return object_.value(key, Json()); }
  [[nodiscard]] bool has(const char* key) const { return !raw(key).is_null(); }
  [[nodiscard]] HfFields child(const char* key) const {
    if (has(key) && !object_[key].is_object()) refuse(key, "an object");
    return {has(key) ? object_[key] : Json::object(), origin_};
  }
  /// Version 4 of `transformers` has `rope_scaling`, and version 5 has `rope_parameters`.
  [[nodiscard]] const char* rope_spelling() const {
    return raw("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  }
  [[nodiscard]] HfFields rope() const { return child(rope_spelling()); }
  [[nodiscard]] HfFields without_null(const char* key) const {
    Json rest = object_;
    if (!has(key)) rest.erase(key);
    return {std::move(rest), origin_};
  }
  /// A key that is absent takes its default. One that is null stays null.
  [[nodiscard]] HfFields with_defaults(Json defaults) const {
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
  /// Returns a number that is 0 if it is absent.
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

/// Version 5 of `transformers` reads each of these as the others.
inline constexpr std::array kHfExpertCounts{"num_local_experts", "num_experts", "n_routed_experts"};

/// Returns every key that a class has, with its default or null.
io::Json hf_keys_of(const Family& family, const HfClass& hf_class);
/// Returns which of `kHfExpertCounts` is among those keys, or null for a class without experts.
const char* hf_expert_count(const io::Json& keys);
io::Json as_json(const io::Value& value);

}  // namespace meshtrain::models
