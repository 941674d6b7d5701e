#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "diagnostics/text.h"

namespace meshtrain::device {

/// Whether LibTorch's profiler records this thread.
bool is_traced();

/// An interval of a trace, which lasts as long as this object. A thread's spans must nest. While no
/// profiler records the thread, a span costs only the call of `is_traced`.
class Span {
 public:
  using Input = std::variant<at::Tensor, int64_t, double>;
  using Details = std::vector<std::pair<const char*, std::variant<int64_t, std::string>>>;

  /// The detail in which Kineto's file has a span's category.
  static constexpr const char* kCategory = "category";

  /// Records nothing.
  Span() = default;
  template <class... Parts>
  explicit Span(const char* category, const Parts&... name) {
    if (is_traced()) *this = with_details(category, concat(name...), {});
  }

  // The arguments of these two take time to build, so call them only if `is_traced`.

  static Span with_details(const char* category, const std::string& name, const Details& details);
  /// A span that a trace shows as it shows an ATen operator, with the shapes of its inputs.
  static Span of_operator(const char* name, const std::vector<Input>& inputs);

 private:
  std::shared_ptr<void> record_;  ///< an at::RecordFunction, whose header is slow to compile
};

}  // namespace meshtrain::device
