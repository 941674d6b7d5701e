#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "apps/train/commands.h"
#include "diagnostics/error.h"
#include "parallel/comm/launcher.h"

namespace meshtrain::app {
namespace {

/// Under another launcher than ours. Most errors come to all ranks alike, and once rank 0 has
/// reported one and exited, the launcher ends the rest.
void let_first_rank_speak() {
  const auto is_later = [](const char* variable) {
    return std::strtol(parallel::process_variable(variable).c_str(), nullptr, 10) > 0;
  };
  if (std::ranges::none_of(std::array{"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"},
                           is_later))
    return;
  std::signal(SIGTERM, SIG_DFL);
  std::this_thread::sleep_for(std::chrono::seconds(2));
}

void tell(const std::string& prefix, const std::string& message, parallel::Blame blame) {
  if (parallel::report_to_launcher(message, blame)) return;
  let_first_rank_speak();
  std::cerr << concat("error: ", prefix, message, "\n");
}

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

int status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kRefused : kFailed;
}

int report(const std::exception& error, const std::string& prefix) {
  const bool from_peer = dynamic_cast<const PeerError*>(&error) != nullptr;
  tell(prefix, message_of(error), from_peer ? parallel::Blame::kPeer : parallel::Blame::kOwn);
  return status_of(error);
}

void report_named(const std::string& cause) { tell("", cause, parallel::Blame::kNamed); }

}  // namespace meshtrain::app
