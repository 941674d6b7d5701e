#pragma once

#include <set>
#include <string>

#include "checkpoint/folder.h"
#include "checkpoint/keys.h"
#include "data/keys.h"
#include "job/compute_keys.h"
#include "job/mesh_keys.h"
#include "job/registry.h"
#include "job/run_keys.h"
#include "models/keys.h"
#include "optim/keys.h"
#include "report/keys.h"

namespace meshtrain::job {

/// What a TOML file and the flags say. Only job/ and apps/ see a Config; all other code gets its
/// part of the `JobSpec` that is resolved from it.
struct Config {
  /// Declares the keys of every part, and those of every family and optimizer in `registry`.
  void declare(io::Keys& keys);
  /// Returns the family that `model.name` names, or null if this program has none by that name.
  [[nodiscard]] const models::Family* chosen_family() const;
  /// Returns whether `model.name` or `optimizer.name` is that of `owner`.
  [[nodiscard]] bool has_chosen(const std::string& owner) const;
  /// Returns the folder of the weights that a new run starts from, or an empty path for the seed.
  [[nodiscard]] io::Path initial_weights() const;

  Registry registry = Registry::built_in();
  RunKeys run;
  models::ModelKeys model;
  data::DataKeys data;
  data::ValidationKeys validation;
  LossKeys loss;
  optim::OptimizerKeys optimizer;
  optim::ScheduleKeys schedule;
  MeshKeys mesh;
  ComputeKeys compute;
  HealthKeys health;
  checkpoint::CheckpointKeys checkpoint;
  report::MetricsKeys metrics;
  ProfilingKeys profiling;
  CommKeys comm;
  /// The names of the keys that were given, which a value cannot tell if it is the default.
  std::set<std::string> given;
};

checkpoint::CheckpointFolder checkpoint_folder(const Config& config);

}  // namespace meshtrain::job
