#include "parallel/comm/flight.h"

#include <algorithm>
#include <atomic>

namespace meshtrain::parallel {
namespace {

int64_t total_bytes(const std::vector<at::Tensor>& tensors) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += static_cast<int64_t>(tensor.nbytes());
  return bytes;
}

}  // namespace

device::Span Flight::launch(const Operation& operation, const device::Accesses& buffers,
                            const std::string& group, int group_size) {
  if (!device::is_traced()) return {};
  static std::atomic<int64_t> flights = 0;
  number_ = ++flights;
  const int64_t read = total_bytes(buffers.reads);
  const int64_t written = total_bytes(buffers.writes);
  // A collective's size is that of its whole buffer, as nccl-tests count it.
  const int64_t bytes = operation.number > 0 ? std::max(read, written) : read + written;
  return device::Span::with_details(
      kLaunch, concat(group, ": ", operation.name),
      {{kNumber, number_}, {"bytes", bytes}, {"group", group}, {"group_size", group_size}});
}

device::Span Flight::wait(const std::string& group) const {
  if (!device::is_traced()) return {};
  return device::Span::with_details("wait", "wait for " + group, {{kNumber, number_}});
}

}  // namespace meshtrain::parallel
