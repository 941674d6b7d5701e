#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/comm/transport.h"

// The transports: c10d's two back ends, and shared memory.
namespace meshtrain::parallel {

using Store = c10::intrusive_ptr<c10d::Store>;

/// What a rank needs to join a process group.
struct Membership {
  Store store;  ///< of this group alone
  std::string group;
  int rank;
  int size;
  std::chrono::seconds timeout;
  std::chrono::seconds connect_timeout = timeout;
  /// Over Gloo, a group of more ranks than this keeps a few sockets for each, not a full mesh.
  int largest_full_mesh = 8;
  /// The id of the launcher that this rank descends from, or 0 if it was started by hand.
  int launcher = 0;
};
using MakeTransport = std::function<std::unique_ptr<Transport>(const Membership&)>;

MakeTransport gloo_backend(const std::string& master_address);
/// All ranks of the group call it. Returns null on all of them if they cannot share memory.
std::unique_ptr<Transport> make_shared_memory_transport(const Membership& membership);
/// Returns a transport that enqueues on the current CUDA stream, and whose waits are no-ops.
std::unique_ptr<Transport> make_nccl_transport(const Membership& membership, c10::Device device);

}  // namespace meshtrain::parallel
