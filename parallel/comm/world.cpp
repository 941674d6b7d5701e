#include "parallel/comm/world.h"

#include <algorithm>
#include <numeric>

#include "diagnostics/error.h"
#include "io/hash.h"

namespace meshtrain::parallel {

Group World::group(const std::vector<int>& ranks, const std::string& purpose, GroupKind kind) {
  const auto self = std::ranges::find(ranks, rank_);
  if (self == ranks.end()) throw Error("rank ", rank_, " is not one of ", join(ranks));
  if (ranks.size() == 1) return {};
  const std::string name = concat(purpose, "/", io::to_hex(io::hash(join(ranks))));
  const bool control = kind == GroupKind::kControl;
  auto& groups = control ? control_groups_ : groups_;
  if (const auto known = groups.find(name); known != groups.end()) return known->second;
  const auto index = static_cast<int>(self - ranks.begin());
  const auto count = static_cast<int>(ranks.size());
  const auto peer = count == 2 ? std::optional(ranks[1 - index]) : std::nullopt;
  return groups
      .emplace(name, Group(purpose, index, count, connect_(name, index, count, kind),
                           activity_.in_group(concat("'", purpose, "' from rank ", ranks.front(),
                                                     " to ", ranks.back())),
                           control ? Ledger::Account() : ledger_.account(name, peer),
                           control ? device::Streams::of(at::kCPU) : streams_))
      .first->second;
}

Group World::everyone(const std::string& purpose, GroupKind kind) {
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  return group(ranks, purpose, kind);
}

Group World::control_group(const std::string& purpose) {
  // Errors and hang reports call such a group slow, because it may wait for a disk.
  return everyone("slow " + purpose, GroupKind::kControl);
}

Group World::host_group(const std::string& purpose) {
  return host_groups_.emplace_back(everyone(purpose, GroupKind::kControl));
}

void World::set_timeout(std::chrono::seconds timeout) const {
  for (const auto& [name, group] : groups_) group.set_timeout(timeout);
  for (const Group& group : host_groups_) group.set_timeout(timeout);
}

Traffic World::traffic(const std::string& prefix) const {
  Traffic total;
  for (const auto& [name, group] : groups_) {
    if (!name.starts_with(prefix)) continue;
    total.bytes_sent += group.traffic().bytes_sent;
    total.all_gathers += group.traffic().all_gathers;
    total.reduce_scatters += group.traffic().reduce_scatters;
    total.all_reduces += group.traffic().all_reduces;
    total.bytes_exchanged += group.traffic().bytes_exchanged;
  }
  return total;
}

}  // namespace meshtrain::parallel
