#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/folder.h"
#include "checkpoint/manifest.h"
#include "parallel/dtensor/state_dict.h"

namespace meshtrain::checkpoint {

/// A box of a tensor that this rank is to write.
struct Part {
  std::string name;
  parallel::Shape shape;
  parallel::Box box;
  at::Tensor values;
};

struct Snapshot {
  RunState run;
  std::vector<Part> parts;
  /// Small files that travel with the tensors, by name. Rank 0's count.
  std::map<std::string, std::string> attachments;
};

/// Views of this rank's share of the writing. Replicas divide their rows, so nothing is stored
/// twice.
std::vector<Part> share_of(const parallel::StateDict& state);

/// Writes, syncs and publishes a checkpoint. All ranks of `group` call it together, and if any one
/// fails they all throw, and the folder is as it was.
void write_checkpoint(const parallel::Group& group, const CheckpointFolder& folder,
                      const Snapshot& snapshot);

}  // namespace meshtrain::checkpoint
