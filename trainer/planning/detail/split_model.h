#pragma once

#include "trainer/planning/ledger.h"
#include "trainer/planning/unit_cost.h"
#include "trainer/setup/layout.h"
#include "trainer/setup/parallelize.h"
#include "trainer/setup/trained_model.h"
#include "trainer/step/batches.h"

namespace meshtrain::trainer {

/// The model of a resolved config, split as on rank 0 of a run whose messages go nowhere.
class SplitModel {
 public:
  explicit SplitModel(const Config& config)
      : model_(build_trained_model(config)),
        tensor_degree_(Layout::of(config).tp),
        world_(imaginary_world(Layout::of(config).world_size())),
        layouts_(split_units(*model_, config, world_)) {
    MetaLedger::get();
  }

  [[nodiscard]] nn::Model& model() const { return *model_; }
  /// It refers to this.
  [[nodiscard]] Rehearsal rehearsal(const Batches& batches, at::ScalarType dtype) const {
    return {.model = model_.get(),
            .layouts = &layouts_,
            .world = &world_,
            .batch = batches.without_data(),
            .dtype = dtype,
            .seq_len = batches.seq_len(),
            .tensor_degree = tensor_degree_,
            .weight_gradients = nn::WeightGradients::kNow};
  }

 private:
  std::unique_ptr<nn::Model> model_;
  int tensor_degree_;
  parallel::World world_;
  parallel::Layouts layouts_;
};

}  // namespace meshtrain::trainer
