#pragma once

#include "nn/tape.h"
#include "parallel/tensor/plan.h"
#include "trainer/step/axes.h"

namespace meshtrain::trainer {

/// One pass of one micro-batch through a unit. Bytes count from what was held before it.
struct PassCost {
  int64_t peak_bytes = 0;
  int64_t kept_bytes = 0;  ///< negative where it frees more than it takes
  int64_t written_bytes = 0;
  BytesByAxis sent{};
  double product_flops = 0;
  double attention_flops = 0;      ///< with the masked half
  int64_t tp_bytes_in_pieces = 0;  ///< the part of `sent` that async tensor parallelism overlaps
};

/// The unit's input counts as its own, and its output does not.
struct UnitCost {
  PassCost forward;
  PassCost backward;
  PassCost weight_gradients;  ///< nothing, unless they are deferred
};

/// A rank of a run of any size, whose messages go nowhere.
parallel::World imaginary_world(int size);

struct Rehearsal {
  const nn::Model* model;  ///< split over `world`
  const parallel::Layouts* layouts;
  const parallel::World* world;
  nn::MicroBatch batch;  ///< on the meta device
  at::ScalarType dtype;
  int64_t seq_len;
  int tensor_degree;
  nn::WeightGradients weight_gradients;
};

/// Runs the unit's own code on tensors without data, and counts what it allocates and sends.
UnitCost rehearse(const Rehearsal& rehearsal, int unit, nn::Keep keep);

}  // namespace meshtrain::trainer
