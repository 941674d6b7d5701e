#pragma once

#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include "device/span.h"

// Puts a kernel's call into a trace, with the shapes of its arguments. A kernel declares nothing
// for that, since the tensors are found wherever its arguments hold them.
namespace meshtrain::kernels::detail {

using TracedInputs = std::vector<device::Span::Input>;

/// Converts to any type, so that a struct's fields can be counted by initializing them.
struct AnyField {
  template <class T>
  operator T() const;
};

template <class Struct, class... Fields>
constexpr size_t field_count() {
  if constexpr (requires { Struct{Fields()..., AnyField()}; }) {
    return field_count<Struct, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
void add_input(TracedInputs& inputs, const T& value);

void add_inputs(TracedInputs& inputs, const auto&... values) { (add_input(inputs, values), ...); }

#define MESHTRAIN_ADD_FIELDS(count, ...)            \
  if constexpr (field_count<Struct>() == (count)) { \
    const auto& [__VA_ARGS__] = value;              \
    add_inputs(inputs, __VA_ARGS__);                \
  }

/// A struct of more than ten fields adds nothing.
template <class Struct>
void add_fields([[maybe_unused]] TracedInputs& inputs, [[maybe_unused]] const Struct& value) {
  MESHTRAIN_ADD_FIELDS(1, a)
  MESHTRAIN_ADD_FIELDS(2, a, b)
  MESHTRAIN_ADD_FIELDS(3, a, b, c)
  MESHTRAIN_ADD_FIELDS(4, a, b, c, d)
  MESHTRAIN_ADD_FIELDS(5, a, b, c, d, e)
  MESHTRAIN_ADD_FIELDS(6, a, b, c, d, e, f)
  MESHTRAIN_ADD_FIELDS(7, a, b, c, d, e, f, g)
  MESHTRAIN_ADD_FIELDS(8, a, b, c, d, e, f, g, h)
  MESHTRAIN_ADD_FIELDS(9, a, b, c, d, e, f, g, h, i)
  MESHTRAIN_ADD_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
}

#undef MESHTRAIN_ADD_FIELDS

/// Adds a tensor or a number, or those in a list or a plain struct. Any other type adds nothing.
template <class T>
void add_input([[maybe_unused]] TracedInputs& inputs, [[maybe_unused]] const T& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    inputs.emplace_back(value);
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    inputs.emplace_back(static_cast<int64_t>(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    inputs.emplace_back(static_cast<double>(value));
  } else if constexpr (std::ranges::range<T>) {
    for (const auto& item : value) add_input(inputs, item);
  } else if constexpr (std::is_aggregate_v<T>) {
    add_fields(inputs, value);
  }
}

/// Is called as `kernel` is. Only the calling thread records it, whichever threads do the work.
template <class Result, class... Arguments>
class TracedKernel {
 public:
  TracedKernel(const char* name, Result (*kernel)(Arguments...)) : name_(name), kernel_(kernel) {}

  Result operator()(Arguments... arguments) const {
    const device::Span span = device::is_traced() ? open_span(arguments...) : device::Span();
    return kernel_(std::forward<Arguments>(arguments)...);
  }

 private:
  [[nodiscard]] device::Span open_span(const auto&... arguments) const {
    TracedInputs inputs;
    add_inputs(inputs, arguments...);
    return device::Span::of_operator(name_, inputs);
  }

  const char* name_;
  Result (*kernel_)(Arguments...);
};

}  // namespace meshtrain::kernels::detail
