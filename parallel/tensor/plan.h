#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "nn/module.h"
#include "parallel/dtensor/dtensor.h"
#include "parallel/tensor/sequence_parallel.h"

namespace meshtrain::parallel {

/// How a parameter lies on the tensor-parallel mesh, which is the state that FSDP takes it in.
struct ParameterLayout {
  DTensorSpec spec;
  /// Each rank's gradient is one term of the sum, as when it sees some of the tokens or heads.
  bool partial_gradient = false;
};
using Layouts = std::map<const nn::Parameter*, ParameterLayout>;

/// What a style works with.
struct TensorParallel {
  /// Records the parameter's layout, and returns this rank's part of it.
  Box place(const nn::Parameter& parameter, Placement placement, bool partial_gradient = false);

  DeviceMesh mesh;
  int rank;
  Group group;
  nn::ExchangeSlot tokens;
  bool loss_parallel;
  Layouts layouts;
};

/// Places a leaf's parameters and fills its strategy.
using Style = std::function<void(nn::Module&, TensorParallel&)>;

/// From module name to style. A `*` in a name stands for one component, such as a layer's number.
using Plan = std::vector<std::pair<std::string, Style>>;

/// `mesh` has one dimension. Every line of the plan must match a module, and every parameter must
/// be placed: one that was forgotten would silently miss the sum of its gradient.
Layouts apply_plan(const Plan& plan, nn::Module& model, World& world, const DeviceMesh& mesh,
                   bool loss_parallel, TensorTraffic traffic = TensorTraffic::kWhole);

}  // namespace meshtrain::parallel
