#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace meshtrain::nn {

/// Takes a recurrent layer's state through the stretches of a sample, each of which is a run of
/// consecutive tokens. This base class has one stretch. Context parallelism overrides it to pass
/// the state between the ranks.
class StateRelay {
 public:
  enum class Order : uint8_t { kFirstToLast, kLastToFirst };
  /// Changes the state in place, from one end of this rank's stretch of that index to the other.
  using Step = c10::function_ref<void(int64_t stretch)>;

  StateRelay() = default;
  StateRelay(const StateRelay&) = delete;
  StateRelay& operator=(const StateRelay&) = delete;
  virtual ~StateRelay() = default;

  /// Returns how many stretches of equal length this rank's tokens are.
  [[nodiscard]] virtual int64_t stretches() const { return 1; }
  /// Calls `step` for each of them, with the contiguous `state` as the stretch before has left it.
  virtual void walk(Order /*order*/, const at::Tensor& /*state*/, Step step) const { step(0); }
};

}  // namespace meshtrain::nn
