#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/launch/launch_environment.h"
#include "parallel/comm/transport.h"

// c10d's two back ends as transports.
namespace meshtrain::parallel {

using Store = c10::intrusive_ptr<c10d::Store>;

struct Membership {
  Store store;  ///< of this group alone
  std::string group;
  int rank;
  int size;
  std::chrono::seconds timeout;
  std::chrono::seconds connect_timeout = timeout;
  /// Over Gloo, a group of more ranks than this keeps a few sockets for each, not a full mesh.
  int largest_full_mesh = 8;
};
using MakeTransport = std::function<std::unique_ptr<Transport>(const Membership&)>;

MakeTransport gloo_backend(const LaunchEnvironment& launch);
/// Its operations go onto the stream that is current when they start, and its waits do nothing.
std::unique_ptr<Transport> make_nccl_transport(const Membership& membership, c10::Device device);

}  // namespace meshtrain::parallel
