#pragma once

#include <compare>
#include <string>

#include "job/mesh_keys.h"
#include "parallel/dtensor/device_mesh.h"

namespace meshtrain::job {

/// The degree of each kind of parallelism in a run.
struct Layout {
  /// Parses "fsdp=2,tp=2". A degree that is not named is 1.
  static Layout parse(const std::string& text);
  /// Takes the degrees as the keys have them, so a shard degree of -1 stays -1.
  static Layout of(const MeshKeys& keys);
  /// Fills in a shard degree of -1, and refuses degrees that do not multiply to `world_size`.
  static Layout of(const MeshKeys& keys, int world_size);

  [[nodiscard]] int world_size() const { return pp * ddp * fsdp * cp * tp; }
  /// Returns how many ranks take different samples.
  [[nodiscard]] int data_parallel() const { return ddp * fsdp; }
  /// The mesh has the dimensions pp, dp_replicate, dp_shard, cp and tp.
  [[nodiscard]] parallel::DeviceMesh mesh() const;
  /// The same ranks as pp, dp_replicate, efsdp, ep and etp. FSDP shards the experts over efsdp.
  [[nodiscard]] parallel::DeviceMesh expert_mesh() const;
  /// Spells the layout as `parse` takes it, or as "1 rank".
  [[nodiscard]] std::string describe() const;
  void write_to(MeshKeys& keys) const;
  auto operator<=>(const Layout&) const = default;

  int pp = 1;
  int ddp = 1;
  int fsdp = 1;
  int cp = 1;
  int tp = 1;
  // These two add no ranks. They regroup those of fsdp, cp and tp for the experts.
  int ep = 1;
  int etp = 1;
};

/// Returns the size of the smallest run that has the keys' degrees.
int fewest_ranks(const MeshKeys& keys);

}  // namespace meshtrain::job
