#pragma once

#include <cstdint>
#include <string>

#include "parallel/dtensor/device_mesh.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// The degree of each kind of parallelism in a run.
struct Layout {
  /// Parses "fsdp=2,tp=2". A degree that is not named is 1.
  static Layout parse(const std::string& text);
  /// `config` is resolved.
  static Layout of(const Config& config);

  [[nodiscard]] int world_size() const { return pp * ddp * fsdp * cp * tp; }
  /// How many ranks take different samples.
  [[nodiscard]] int data_parallel() const { return ddp * fsdp; }
  /// With the dimensions pp, dp_replicate, dp_shard, cp and tp.
  [[nodiscard]] parallel::DeviceMesh mesh() const;
  /// The same ranks as pp, dp_replicate, efsdp, ep and etp. FSDP shards the experts over efsdp.
  [[nodiscard]] parallel::DeviceMesh expert_mesh() const;
  /// As `parse` takes it, or "1 rank".
  [[nodiscard]] std::string describe() const;
  void write_to(Config& config) const;

  int pp = 1;
  int ddp = 1;
  int fsdp = 1;
  int cp = 1;
  int tp = 1;
  // These two add no ranks. They regroup those of fsdp, cp and tp for the experts.
  int ep = 1;
  int etp = 1;
};

/// Fills in a shard degree of -1, and refuses degrees that do not multiply to `world_size`.
void resolve_shard_degree(Config::Parallelism& degrees, int world_size);

/// The smallest run that has those degrees.
int fewest_ranks(const Config::Parallelism& degrees);

/// Lowers the local batch and the micro-batch until they divide the global batch, which is set, and
/// those of the stages.
void fit_batch(Config& config, const Layout& layout);

/// The samples of one forward pass.
int64_t micro_batch_size(const Config& config);

}  // namespace meshtrain::trainer
