#pragma once

#include <ATen/core/Tensor.h>

#include "parallel/comm/world.h"
#include "parallel/dtensor/spec.h"

namespace meshtrain::parallel {

/// Returns the process group of the slice of `mesh` that contains this rank.
Group group_of(World& world, const DeviceMesh& mesh, const std::string& purpose);

/// Returns a view of the box `wanted`, given that `tensor` holds the box `held`.
at::Tensor view_of(const at::Tensor& tensor, const Box& held, const Box& wanted);

/// One rank's part of a distributed tensor. Like a tensor, it is a handle: copies share memory.
class DTensor {
 public:
  /// Shares `local`, which must have the size of the rank's box.
  static DTensor from_local(at::Tensor local, DTensorSpec spec, int rank);
  /// Copies the rank's part of `full`, which must be the same on all ranks.
  static DTensor distribute(const at::Tensor& full, const DeviceMesh& mesh, Placements placements,
                            int rank);

  [[nodiscard]] const DTensorSpec& spec() const { return spec_; }
  [[nodiscard]] const at::Tensor& local() const { return local_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] Box box() const { return spec_.box_of(rank_); }
  /// Returns a DTensor with the same spec and another local shard.
  [[nodiscard]] DTensor with_local(at::Tensor local) const;

  // Collectives: all ranks of the mesh must call them. The results never alias this tensor.

  [[nodiscard]] DTensor redistribute(World& world, Placements placements) const;
  [[nodiscard]] at::Tensor full_tensor(World& world) const;

 private:
  DTensor(at::Tensor local, DTensorSpec spec, int rank)
      : local_(std::move(local)), spec_(std::move(spec)), rank_(rank) {}

  at::Tensor local_;
  DTensorSpec spec_;
  int rank_;
};

}  // namespace meshtrain::parallel
