#pragma once

#include <map>

#include "data/batch.h"
#include "job/step_spec.h"
#include "nn/tape.h"
#include "parallel/tensor/plan.h"
#include "report/axes.h"

namespace meshtrain::planner {

using report::BytesByAxis;
using enum report::AxisIndex;

/// The traffic and the arithmetic that take a rank's time.
struct Work {
  void add(const Work& more, int64_t repeats = 1);

  BytesByAxis sent{};
  int64_t tp_bytes_in_pieces = 0;  ///< The part of `sent` that async tensor parallelism overlaps.
  double product_flops = 0;
  double attention_flops = 0;  ///< The masked half is included.
  double written_bytes = 0;
  // These two grow with the number of micro-batches, and not with their size.
  double unit_passes = 0;         ///< The forwards through a unit, each with its backward.
  double weights_multiplied = 0;  ///< The elements that those passes multiply by.
};

/// One pass of one micro-batch through a unit. Bytes count from what was held before it.
struct PassCost : Work {
  int64_t peak_bytes = 0;
  int64_t kept_bytes = 0;  ///< It is negative where the pass frees more than it takes.
};

/// What one micro-batch costs in a unit. The unit's input is counted, and its output is not.
struct UnitCost {
  PassCost forward;
  PassCost backward;
  PassCost weight_gradients;  ///< It is zero unless the schedule defers them.
};

/// Which units are run on meta tensors to count their activations. Code that does not declare
/// `Support::meta_tensors` could crash on them, which a command that goes on to train cannot risk.
enum class UnitCode : uint8_t { kAlwaysRun, kRunIfDeclared };
inline bool runs_units(UnitCode code, const job::StepSpec& spec) {
  return code == UnitCode::kAlwaysRun || spec.model.support.meta_tensors;
}

/// A step's model as rank 0 has it, run on meta tensors, which have shapes and no data.
struct MetaRun {
  MetaRun(const job::StepSpec& spec, const data::BatchSpec& batch_spec,
          at::ScalarType compute_dtype, UnitCode code = UnitCode::kAlwaysRun);

  /// Runs the unit's code, and counts what it allocates and sends. A unit that needs data, or an
  /// operation without a meta kernel, is noted in `uncosted`. It then counts, as all do without
  /// `runs_units`, with its FLOPs and with its input as all that it keeps.
  UnitCost cost_of(int unit, nn::Keep keep);
  /// Returns the most that the unit's forward pass allocates without gradients, with its input.
  [[nodiscard]] int64_t forward_peak_bytes(int unit) const;
  /// Returns the bytes of the stream that leaves the unit, on one rank.
  [[nodiscard]] int64_t stream_bytes(int unit) const;

  std::unique_ptr<nn::Model> model;
  parallel::World world;
  parallel::Layouts layouts;
  nn::MicroBatch batch;
  at::ScalarType dtype;
  int64_t seq_len;
  int tensor_degree;
  nn::WeightGradients weight_gradients = nn::WeightGradients::kNow;
  bool runs_units;
  /// For each unit, the first one with the same types of modules, the same parameters and layouts,
  /// and the same FLOPs and widths. Units of one kind have one cost.
  std::vector<int> first_of_kind;
  std::map<std::string, std::string> uncosted;  ///< The units that could not run, and why.
};

}  // namespace meshtrain::planner
