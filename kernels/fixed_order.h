#pragma once

namespace meshtrain::kernels {

/// While it lives, the CPU kernels that this thread calls add in an order that does not depend on
/// the number of threads, samples or heads. It belongs to the thread, as LibTorch's grad mode does.
class FixedOrder {
 public:
  explicit FixedOrder(bool on);
  FixedOrder(const FixedOrder&) = delete;
  FixedOrder& operator=(const FixedOrder&) = delete;
  ~FixedOrder();

  static bool is_on();

 private:
  bool was_on_;
};

}  // namespace meshtrain::kernels
