#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "parallel/comm/backends.h"

namespace c10d {
class Backend;
}
namespace gloo::transport {
class Device;
}

namespace meshtrain::parallel {

/// A network interface, and the thread that serves all of a rank's sockets on it.
using GlooDevice = std::shared_ptr<gloo::transport::Device>;
GlooDevice make_gloo_device(const LaunchEnvironment& launch);

/// A rank's sockets to the others of a group.
///
/// A small group is one Gloo context, which is a full mesh. Among N ranks that takes N open files
/// in each, and N^3 bytes through the store. So a large group has a context for each pair that
/// talks: from the start for the neighbours in its ring and its tree, and for others at first use.
class GlooConnections {
 public:
  GlooConnections(Membership membership, GlooDevice device);
  GlooConnections(const GlooConnections&) = delete;
  GlooConnections& operator=(const GlooConnections&) = delete;
  ~GlooConnections();

  [[nodiscard]] int rank() const { return membership_.rank; }
  [[nodiscard]] int size() const { return membership_.size; }
  /// The rank that far along the ring, in either direction.
  [[nodiscard]] int peer(int distance) const { return (rank() + size() + distance) % size(); }
  [[nodiscard]] bool is_full_mesh() const { return size() <= membership_.largest_full_mesh; }

  /// Messages with one tag are matched by order. Any thread may call this.
  Wait post(const std::vector<Message>& sends, const std::vector<Message>& receives, int tag,
            std::chrono::seconds timeout);
  /// Starts Gloo's built-in all-reduce. It needs a full mesh.
  Wait all_reduce(const at::Tensor& values, std::chrono::seconds timeout);

 private:
  using Backend = c10::intrusive_ptr<c10d::Backend>;

  [[nodiscard]] Backend connect(const Store& store, int index, int count) const;
  /// Each of `peers` must be asking for this rank too.
  void connect_pairs(const std::set<int>& peers);

  Membership membership_;
  GlooDevice device_;
  Backend mesh_;
  std::mutex mutex_;
  std::map<int, Backend> pairs_;
};

}  // namespace meshtrain::parallel
