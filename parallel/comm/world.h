#pragma once

#include <map>
#include <string>
#include <vector>

#include "parallel/comm/group.h"

namespace meshtrain::parallel {

/// This rank's place in the run, and the process groups that it is in.
class World {
 public:
  /// A run of one rank.
  World() = default;
  World(int rank, int size, Connector connector,
        device::Streams streams = device::Streams::of(at::kCPU))
      : rank_(rank),
        size_(size),
        connect_(std::move(connector)),
        streams_(std::move(streams)),
        ledger_(streams_) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Activity& activity() const { return activity_; }
  [[nodiscard]] const Ledger& ledger() const { return ledger_; }
  [[nodiscard]] const device::Streams& streams() const { return streams_; }

  /// The group of `ranks`, in that order. The first call connects, so all of them must make it at
  /// the same point. Groups with different purposes never wait on each other.
  Group group(const std::vector<int>& ranks, const std::string& purpose,
              GroupKind kind = GroupKind::kTensors);
  Group everyone(const std::string& purpose, GroupKind kind = GroupKind::kTensors);
  /// All ranks, for text and barriers that may wait for a disk, perhaps from a background thread.
  /// It runs on the host, and has an hour more for each operation.
  Group control_group(const std::string& purpose);
  /// The same for text that waits for no disk, so it follows `set_timeout`.
  Group host_group(const std::string& purpose);

  /// Sets the timeout of the groups that exist, except the control groups.
  void set_timeout(std::chrono::seconds timeout) const;

  /// The sum over the groups whose purpose starts with `prefix`, except the control groups.
  [[nodiscard]] Traffic traffic(const std::string& prefix) const;

 private:
  int rank_ = 0;
  int size_ = 1;
  Connector connect_;
  device::Streams streams_;
  Activity activity_;
  Ledger ledger_;
  std::map<std::string, Group> groups_;
  std::map<std::string, Group> control_groups_;
  std::vector<Group> host_groups_;
};

}  // namespace meshtrain::parallel
