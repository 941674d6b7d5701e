#pragma once

#include <c10/util/accumulate.h>

#include <cstdint>
#include <vector>

#include "parallel/tensor/plan.h"

namespace meshtrain::parallel {

/// Where a group's parameters lie in its flat buffers, in elements. Each is split by rows, or
/// along its layout's `shard_dim`, and a rank's part is padded so that they can be sent as they
/// are.
struct FlatLayout {
  struct Slot {
    Shape shape;  ///< of the tensor-parallel piece, which is what is gathered
    int64_t numel;
    int64_t whole_offset;
    int64_t padded_shard_numel;
    int64_t shard_offset;
    /// The product of the dimensions before the one that is split. A shard has a run from each.
    int64_t stacked = 1;
  };

  FlatLayout(const std::vector<nn::Parameter*>& parameters, const Layouts& layouts, int rank,
             int shard_degree)
      : degree(shard_degree) {
    for (const nn::Parameter* parameter : parameters) {
      const Box piece = layouts.at(parameter).spec.box_of(rank);
      const int dim = layouts.at(parameter).shard_dim;
      Box padded_shard = piece;
      padded_shard.size.at(dim) = (piece.size.at(dim) + degree - 1) / degree;
      slots.push_back(
          {.shape = piece.size,
           .numel = piece.numel(),
           .whole_offset = whole_numel,
           .padded_shard_numel = padded_shard.numel(),
           .shard_offset = shard_numel,
           .stacked = c10::multiply_integers(piece.size.begin(), piece.size.begin() + dim)});
      whole_numel += piece.numel();
      shard_numel += padded_shard.numel();
    }
  }

  /// The layout of the same tensors with a further, last dimension of that size.
  [[nodiscard]] FlatLayout widened(int64_t size) const {
    FlatLayout wide = *this;
    wide.whole_numel *= size;
    wide.shard_numel *= size;
    for (Slot& slot : wide.slots) {
      slot.shape.push_back(size);
      for (int64_t* count :
           {&slot.numel, &slot.whole_offset, &slot.padded_shard_numel, &slot.shard_offset})
        *count *= size;
    }
    return wide;
  }

  /// Whether the shards, laid end to end, already are the whole parameters.
  [[nodiscard]] bool shards_line_up() const {
    return degree == 1 || (slots.size() == 1 && slots[0].stacked == 1);
  }

  int64_t degree;
  std::vector<Slot> slots;
  int64_t whole_numel = 0;
  int64_t shard_numel = 0;
};

}  // namespace meshtrain::parallel
