#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <memory>

#include "parallel/comm/transport.h"
#include "parallel/launch/launch_environment.h"
#include "parallel/launch/store_socket.h"

namespace c10d {
class Store;
}

namespace meshtrain::parallel {

/// The time limits for connecting, and for each collective or transfer.
struct Timeouts {
  std::chrono::seconds connect{300};
  std::chrono::seconds operation{100};
};

/// How the tensors of a group travel on the host, if all its ranks are on one machine.
enum class LocalTransport : uint8_t { kSharedMemory, kGloo };

/// The result of the rendezvous: this rank's place in the run, the store, and a way to make groups.
struct Meeting {
  int rank;
  int size;
  int ranks_here;  ///< on this machine
  std::shared_ptr<c10d::Store> store;
  Connector connect;
};

/// Waits at the run's store until all ranks have come, or names those that have not. The groups
/// that are made through the result move tensors on `device`, by NCCL, shared memory or Gloo;
/// control groups always take Gloo. If the master's address is a loopback one, nothing listens
/// anywhere else.
Meeting meet(const LaunchEnvironment& launch, Timeouts timeouts, c10::Device device = c10::kCPU,
             LocalTransport local = LocalTransport::kSharedMemory);

/// Returns the master's address at which all ranks reach the store.
std::string reachable_master(const LaunchEnvironment& launch);

/// The rendezvous alone, for processes that make no groups. `launch` has the `reachable_master`.
std::shared_ptr<c10d::Store> meet_at_store(const LaunchEnvironment& launch,
                                           std::chrono::seconds patience);

/// Runs the rendezvous store for as long as the result lives.
std::shared_ptr<void> host_store(StoreSocket socket);

}  // namespace meshtrain::parallel
