#include <c10/util/Exception.h>

#include <iostream>

#include "apps/train/commands.h"
#include "diagnostics/error.h"
#include "parallel/comm/launcher.h"

namespace meshtrain::app {

int report(const std::exception& error, const std::string& prefix) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string message =
      from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  const bool from_peer = dynamic_cast<const PeerError*>(&error) != nullptr;
  if (!parallel::report_to_launcher(message,
                                    from_peer ? parallel::Blame::kPeer : parallel::Blame::kOwn)) {
    std::cerr << concat("error: ", prefix, message, "\n");
  }
  return dynamic_cast<const InputError*>(&error) != nullptr ? kRefused : kFailed;
}

}  // namespace meshtrain::app
