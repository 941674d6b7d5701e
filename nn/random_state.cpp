#include "nn/random_state.h"

#include <ATen/Context.h>

#include <mutex>

namespace meshtrain::nn {
namespace {

template <class Use>
void with_generator(c10::Device device, const Use& use) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  use(generator);
}

}  // namespace

RandomState::RandomState(c10::Device device) : device_(device) {
  with_generator(at::kCPU, [&](const at::Generator& host) { on_host_ = host.get_state(); });
  if (!device.is_cuda()) return;
  with_generator(device, [&](const at::Generator& gpu) { on_gpu_ = gpu.get_state(); });
}

void RandomState::restore() const {
  with_generator(at::kCPU, [&](at::Generator& host) { host.set_state(on_host_); });
  if (!device_.is_cuda()) return;
  with_generator(device_, [&](at::Generator& gpu) { gpu.set_state(on_gpu_); });
}

void seed_generators(uint64_t seed, c10::Device device) {
  const auto reseed = [seed](at::Generator& generator) { generator.set_current_seed(seed); };
  with_generator(at::kCPU, reseed);
  if (device.is_cuda()) with_generator(device, reseed);
}

}  // namespace meshtrain::nn
