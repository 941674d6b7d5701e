#pragma once

#include <cstdint>
#include <string>

#include "parallel/dtensor/device_mesh.h"
#include "parallel/pipeline/pipeline.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// The degrees of a run.
struct Layout {
  /// From "fsdp=2,tp=2". A degree that is not named is 1.
  static Layout parse(const std::string& text);
  /// From a resolved config.
  static Layout of(const Config& config);

  [[nodiscard]] int world_size() const { return pp * ddp * fsdp * cp * tp; }
  /// How many ranks take different samples.
  [[nodiscard]] int data_parallel() const { return ddp * fsdp; }
  /// With the dimensions pp, dp_replicate, dp_shard, cp and tp.
  [[nodiscard]] parallel::DeviceMesh mesh() const;
  /// As `parse` takes it, or "1 rank".
  [[nodiscard]] std::string describe() const;
  void write_to(Config& config) const;

  int pp = 1;
  int ddp = 1;
  int fsdp = 1;
  int cp = 1;
  int tp = 1;
};

/// Fills in the shard degree and the global batch size, and refuses what cannot be split that way.
/// The model's sizes must be resolved.
void resolve_layout(Config& config, int world_size);

/// Lowers the local batch and the micro-batch until they divide the global batch, which is set.
void fit_batch(Config& config, const Layout& layout);

/// The samples of one forward pass.
int64_t micro_batch_size(const Config& config);

}  // namespace meshtrain::trainer
