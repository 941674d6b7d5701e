#include "parallel/tensor/plan.h"

#include <fnmatch.h>

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::parallel {
namespace {

/// Sequence parallelism. A micro-batch's tokens are split as one list, not sample by sample: norms
/// and residuals treat each token alone, and a rank's share is then contiguous.
class GroupExchange final : public nn::TokenExchange {
 public:
  explicit GroupExchange(Group group) : group_(std::move(group)) {}

  [[nodiscard]] at::Tensor gather(const at::Tensor& own_rows) const override {
    return group_.stack(own_rows).flatten(0, 1);
  }

  [[nodiscard]] std::function<at::Tensor()> start_sum(const at::Tensor& all_rows) const override {
    const at::Tensor own = all_rows.new_empty({all_rows.size(0) / group_.size(), all_rows.size(1)});
    return [own, wait = group_.reduce_scatter(own, all_rows)] {
      wait();
      return own;
    };
  }

 private:
  Group group_;
};

bool matches(std::string pattern, std::string name) {
  std::ranges::replace(pattern, '.', '/');
  std::ranges::replace(name, '.', '/');
  return fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME) == 0;
}

}  // namespace

Box TensorParallel::place(const nn::Parameter& parameter, Placement placement,
                          bool partial_gradient) {
  const DTensorSpec spec(mesh, {placement}, parameter.shape());
  const auto [entry, added] = layouts.emplace(
      &parameter, ParameterLayout{.spec = spec, .partial_gradient = partial_gradient});
  if (!added && entry->second.spec != spec) {
    throw Error("the plan places ", parameter.name(), " both as ",
                entry->second.spec.placements()[0], " and as ", placement);
  }
  return spec.box_of(rank);
}

Layouts apply_plan(const Plan& plan, nn::Module& model, World& world, const DeviceMesh& mesh,
                   bool loss_parallel) {
  TensorParallel parallel{.mesh = mesh,
                          .rank = world.rank(),
                          .group = group_of(world, mesh, "tp"),
                          .loss_parallel = loss_parallel};
  if (mesh.size() > 1) {
    parallel.tokens = nn::ExchangeSlot(std::make_shared<GroupExchange>(parallel.group));
  }
  const std::vector<nn::Module*> modules = model.modules();
  for (const auto& [pattern, style] : plan) {
    bool used = false;
    for (nn::Module* module : modules) {
      if (!matches(pattern, module->name())) continue;
      style(*module, parallel);
      used = true;
    }
    if (!used) throw Error("the plan names ", pattern, ", and the model has no such module");
  }
  for (const nn::Parameter* parameter : model.parameters()) {
    if (!parallel.layouts.contains(parameter)) {
      throw Error("the plan does not say how ", parameter->name(), " is split");
    }
  }
  return std::move(parallel.layouts);
}

}  // namespace meshtrain::parallel
