// cuda_misuse CASE: makes one mistake on two ranks, so that the tests can see the double catch it.

#include <ATen/ops/ones.h>

#include <iostream>
#include <map>

#include "device/gpu.h"
#include "kernels/gpu/launch.h"
#include "parallel/comm/world.h"
#include "parallel/launch/launcher.h"
#include "parallel/launch/rendezvous.h"

namespace meshtrain {
namespace {

struct Rank {
  [[nodiscard]] at::Tensor ones(int64_t size = 8) const { return at::ones({size}, gpu); }

  int number;
  c10::Device gpu;
  parallel::Group first;
  parallel::Group second;
};

void fill_at(void* address) {
  const kernels::gpu::FillNormal kernel{.out = {.values = {.bytes = static_cast<char*>(address)}},
                                        .width = 8};
  kernels::gpu::launch_on_gpu(kernel, 1, device::current_gpu_stream());
}

void make_no_mistake(const Rank& rank) {
  const at::Tensor values = rank.ones();
  fill_at(values.data_ptr());
  rank.first.all_reduce(values.fill_(rank.number + 1))();
  TORCH_CHECK(values.sum().item<int>() == 24);
  TORCH_CHECK(rank.second.share(rank.number == 0 ? "a" : "b").back() == "b");
  rank.second.barrier();
}

void wait_in_opposite_orders(const Rank& rank) {
  (rank.number == 0 ? rank.first : rank.second).all_reduce(rank.ones())();
  (rank.number == 0 ? rank.second : rank.first).all_reduce(rank.ones())();
}

/// Each rank sends what it computes after it has posted its receive.
void launch_a_new_kernel_behind_a_receive(const Rank& rank) {
  const int peer = 1 - rank.number;
  const parallel::Wait arrival =
      (peer == 0 ? rank.first : rank.second).exchange({}, {{rank.ones(), peer}});
  (peer == 0 ? rank.second : rank.first).exchange({{rank.ones().cos(), peer}}, {})();
  arrival();
}

void run(const std::string& name, const Rank& rank) {
  const std::map<std::string, std::function<void()>> cases{
      {"none", [&] { make_no_mistake(rank); }},
      {"host tensor", [&] { rank.ones().add_(at::ones({8})); }},
      {"host pointer", [&] { fill_at(at::ones({8}).data_ptr()); }},
      {"read on the host", [&] { std::cout << *rank.ones().data_ptr<float>(); }},
      {"wrong device", [&] { fill_at(at::ones({8}, c10::Device(c10::kCUDA, 3)).data_ptr()); }},
      {"use after free",
       [&] {
         void* address = rank.ones().data_ptr();
         fill_at(address);
       }},
      {"free in flight",
       [&] {
         const at::Tensor values = rank.ones();
         const parallel::Wait wait = rank.first.all_reduce(values);
         values.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, rank.gpu));
         wait();
       }},
      {"calls differ", [&] { rank.first.all_reduce(rank.ones(8 + rank.number))(); }},
      {"opposite orders", [&] { wait_in_opposite_orders(rank); }},
      {"first launch", [&] { launch_a_new_kernel_behind_a_receive(rank); }}};
  cases.at(name)();
  rank.ones().sum().item();  // waits for the streams
}

}  // namespace
}  // namespace meshtrain

int main(int argc, char** argv) try {
  using namespace meshtrain;
  const std::vector<std::string> arguments(argv, argv + argc);
  const auto launch = parallel::LaunchEnvironment::read();
  if (!launch) {
    const parallel::Outcome outcome = parallel::launch_ranks(2, arguments);
    std::cerr << outcome.error;
    return outcome.status;
  }
  device::use_gpu(launch->rank);
  const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(launch->rank));
  parallel::World world(launch->rank, 2, parallel::meet(*launch, {}, gpu).connect,
                        device::Streams::of(gpu));
  const Rank rank{launch->rank, gpu, world.everyone("first"), world.everyone("second")};
  run(arguments.at(1), rank);
  std::_Exit(0);
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
