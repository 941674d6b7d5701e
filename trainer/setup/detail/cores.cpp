#include "trainer/setup/detail/cores.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "device/cpu.h"
#include "device/threads.h"
#include "diagnostics/text.h"

namespace meshtrain::trainer {

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

double take_cores(int ranks_on_this_machine, bool may_pin, const parallel::Group& everyone) {
  const std::vector<int> cores = device::allowed_cores();
  const std::string place = concat(host_name(), " ", join(cores));
  const std::vector<std::string> places = everyone.share(place);
  const int64_t sharers = std::ranges::count(places, place);
  const double share = std::min(static_cast<double>(cores.size()) / static_cast<double>(sharers),
                                device::core_quota() / ranks_on_this_machine);
  const char* requested = std::getenv("OMP_NUM_THREADS");
  int threads = requested == nullptr ? 0 : static_cast<int>(std::strtol(requested, nullptr, 10));
  if (threads < 1) threads = std::max(1, static_cast<int>(share));
  device::set_thread_count(threads);
  const int64_t each = std::ssize(cores) / sharers;
  if (may_pin && sharers > 1 && threads <= each) {
    const int64_t before = std::count(places.begin(), places.begin() + everyone.rank(), place);
    device::pin_threads(std::span(cores).subspan(before * each, each));
  }
  return std::min<double>(threads, share);
}

}  // namespace meshtrain::trainer
