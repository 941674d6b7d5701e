#pragma once

#include <cstdint>
#include <ostream>
#include <variant>
#include <vector>

#include "parallel/dtensor/device_mesh.h"

namespace meshtrain::parallel {

using Shape = std::vector<int64_t>;

/// Each rank along the mesh dimension holds the same values.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};
/// The tensor is the sum of what the ranks hold.
struct Partial {
  bool operator==(const Partial&) const = default;
};
/// Splits `dim` into pieces of the rounded-up size, so the last ones may be short or empty. Where
/// several mesh dimensions shard one `dim`, the earlier one splits first.
struct Shard {
  int dim;
  /// The length counts as padded to a multiple of this. All numbers of ranks that divide it then
  /// cut at borders of the same pieces.
  int pieces = 1;
  bool operator==(const Shard&) const = default;
};
/// Like Shard, but later mesh dimensions have already split `dim` into `split_factor` pieces. That
/// is FSDP on top of tensor parallelism.
struct StridedShard {
  int dim;
  int split_factor;
  bool operator==(const StridedShard&) const = default;
};

using Placement = std::variant<Replicate, Partial, Shard, StridedShard>;
using Placements = std::vector<Placement>;

std::ostream& operator<<(std::ostream& out, const Placement& placement);

/// A rectangular part of a tensor.
struct Box {
  static Box whole(const Shape& shape) { return {.offset = Shape(shape.size()), .size = shape}; }

  [[nodiscard]] int64_t numel() const;
  /// Returns the overlap, which may be empty.
  [[nodiscard]] Box intersection(const Box& other) const;
  bool operator==(const Box&) const = default;

  Shape offset;
  Shape size;
};

/// A tensor's mesh, placements and global shape: the single source of which rank owns which box.
class DTensorSpec {
 public:
  DTensorSpec(DeviceMesh mesh, Placements placements, Shape shape);

  [[nodiscard]] const DeviceMesh& mesh() const { return mesh_; }
  [[nodiscard]] const Placements& placements() const { return placements_; }
  /// Returns the global shape.
  [[nodiscard]] const Shape& shape() const { return shape_; }

  [[nodiscard]] Box box_of(int rank) const;
  /// How many ranks hold each element.
  [[nodiscard]] int replica_count() const;
  /// Returns the index of `rank` among those replicas.
  [[nodiscard]] int replica_index(int rank) const;
  [[nodiscard]] bool is_sharded_along(int mesh_dim) const;

  bool operator==(const DTensorSpec&) const = default;

 private:
  DeviceMesh mesh_;
  Placements placements_;
  Shape shape_;
  std::vector<std::vector<int>> splitters_;  ///< per tensor dimension, mesh dimensions in order
};

}  // namespace meshtrain::parallel
