#pragma once

#include <chrono>
#include <memory>

#include "io/file.h"
#include "parallel/comm/launch_environment.h"
#include "parallel/comm/transport.h"

namespace meshtrain::parallel {

struct Timeouts {
  std::chrono::seconds connect{300};
  std::chrono::seconds operation{100};
};

/// Reaches the run's store, and makes groups on c10d's Gloo through it. If the master's address is
/// a loopback one, nothing listens anywhere else.
Connector gloo_connector(const LaunchEnvironment& launch, Timeouts timeouts);

/// A socket that listens on 127.0.0.1. Port 0 takes any free one.
struct LoopbackSocket {
  explicit LoopbackSocket(int wanted_port);

  io::Descriptor descriptor;
  int port = 0;
};

/// Runs the store that ranks meet at, for as long as the result lives.
std::shared_ptr<void> host_store(LoopbackSocket socket);

}  // namespace meshtrain::parallel
