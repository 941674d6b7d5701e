#include "parallel/comm/launch_environment.h"

#include <charconv>
#include <cstdlib>
#include <limits>

#include "diagnostics/error.h"

namespace meshtrain::parallel {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int number(const char* name, std::optional<int> fallback, int lowest,
           int highest = std::numeric_limits<int>::max()) {
  const std::string text = variable(name);
  if (text.empty() && fallback) return *fallback;
  int value = 0;
  const char* end = text.c_str() + text.size();
  const auto [stop, error] = std::from_chars(text.c_str(), end, value);
  if (error != std::errc() || stop != end || value < lowest || value > highest) {
    throw InputError("the environment variable ", name, " is '", text,
                     "'; under a launcher it must be a number from ", lowest, " to ", highest);
  }
  return value;
}

}  // namespace

std::optional<LaunchEnvironment> LaunchEnvironment::read() {
  if (variable("RANK").empty() || variable("WORLD_SIZE").empty()) return std::nullopt;
  LaunchEnvironment launch;
  launch.world_size = number("WORLD_SIZE", std::nullopt, 1);
  launch.rank = number("RANK", std::nullopt, 0, launch.world_size - 1);
  launch.local_rank = number("LOCAL_RANK", launch.rank, 0);
  launch.local_world_size = number("LOCAL_WORLD_SIZE", launch.world_size, 1);
  if (launch.world_size == 1) return launch;
  launch.master_address = variable("MASTER_ADDR");
  if (launch.master_address.empty()) {
    throw InputError("RANK and WORLD_SIZE are set, so MASTER_ADDR must name the host of rank 0");
  }
  launch.master_port = number("MASTER_PORT", std::nullopt, 1, 65535);
  launch.launcher_hosts_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  launch.restart_count = number("TORCHELASTIC_RESTART_COUNT", 0, 0);
  return launch;
}

}  // namespace meshtrain::parallel
