#pragma once

#include "io/keys.h"

namespace meshtrain::job {

/// The names of the modules of each pipeline stage.
using StageModules = std::vector<std::vector<std::string>>;

/// How a pipeline's stages are cut. With none of these keys, the stages have about equal FLOPs.
struct SplitKeys {
  void declare(io::Keys& keys);
  bool operator==(const SplitKeys&) const = default;

  std::optional<int64_t> layers_per_stage;
  std::optional<int64_t> first_stage_less_layers;
  std::optional<int64_t> last_stage_less_layers;
  StageModules modules;  ///< Unless it is empty, it overrules the other keys.
};

}  // namespace meshtrain::job
