#include "optim/muon.h"

#include <algorithm>
#include <cmath>

#include "device/span.h"
#include "optim/adamw.h"
#include "optim/detail/add_scaled.h"
#include "optim/detail/whole_matrices.h"
#include "optim/newton_schulz.h"
#include "optim/per_group.h"

namespace meshtrain::optim {
namespace {

/// If the parameter is a stack, this returns the shape of one of its matrices.
std::pair<int64_t, int64_t> rows_and_columns(const nn::Parameter& parameter) {
  return {parameter.shape().end()[-2], parameter.shape().back()};
}

at::TensorOptions compute_options(const ParameterShard& shard) {
  return (shard.compute_copy.defined() ? shard.compute_copy : shard.weight.local()).options();
}

/// Returns how many matrices of a stack go through Newton-Schulz together. A GPU needs about a
/// millisecond of work to hide an iteration's launches, and a CPU wants the batch in its cache.
int64_t largest_batch(const nn::Parameter& parameter, bool on_gpu) {
  const auto [rows, columns] = rows_and_columns(parameter);
  const int64_t elements = on_gpu ? 1 << 25 : 1 << 16;
  return std::max<int64_t>(1, std::min(elements, parameter.numel()) / (rows * columns));
}

class Muon final : public Optimizer {
 public:
  explicit Muon(const Hyperparameters& settings)
      : momentum_(settings.own.real("muon_momentum")),
        has_original_scale_(settings.own.text("muon_lr_scale") == "original"),
        weight_decay_(settings.weight_decay),
        groups_(settings.groups),
        adamw_(per_group(adamw(), settings, groups_)) {}

  [[nodiscard]] std::vector<StateSpec> state_of(const nn::Parameter& parameter) const override {
    if (!takes_muon(parameter)) return adamw_->state_of(parameter);
    return {{.name = "momentum_buffer"}};
  }

  [[nodiscard]] WholeMatrixWork whole_matrix_work(const nn::Parameter& parameter,
                                                  bool on_gpu) const override {
    if (!takes_muon(parameter)) return {};
    const auto [rows, columns] = rows_and_columns(parameter);
    const int64_t order = std::min(rows, columns);
    return {.matrices = parameter.numel() / (rows * columns),
            .flops_each = newton_schulz_flops(rows, columns, on_gpu),
            // Two gathered batches, two iterates, and the shards of two rounds on their way.
            .scratch_elements =
                largest_batch(parameter, on_gpu) * ((8 * rows * columns) + (4 * order * order))};
  }

  void connect(const std::vector<ParameterShard>& shards, parallel::World& world) override {
    form_cohorts(shards, world);
    if (!world.streams().concurrent) return;
    // NCCL connects two ranks, and takes buffers for that, at the first message between them.
    for (const Cohort& cohort : cohorts_) {
      const at::TensorOptions compute = compute_options(shards[cohort.members.front()]);
      const auto zeros = [&](WholeMatrices::Index index) {
        const ParameterShard& shard = shards[cohort.members[index.member]];
        return index.within(shard.state[0].local(), shard.weight.box()).to(compute.dtype());
      };
      cohort.matrices.run({.options = compute,
                           .read = zeros,
                           .transform = std::identity(),
                           .write = [](WholeMatrices::Index, const at::Tensor&) {}});
    }
  }

  void update(const std::vector<ParameterShard>& shards, const Step& step) override {
    // A custom training loop need not have called `connect`.
    if (cohorts_.empty()) form_cohorts(shards, *step.world);
    for (const Cohort& cohort : cohorts_) update_matrices(cohort, shards, step);
    std::vector<ParameterShard> others;
    std::ranges::remove_copy_if(
        shards, std::back_inserter(others),
        [](const ParameterShard& shard) { return takes_muon(*shard.parameter); });
    adamw_->update(others, step);
  }

  [[nodiscard]] bool is_fused() const override { return true; }

 private:
  /// Parameters that lie on the same ranks in the same dtype, and so travel together.
  struct Cohort {
    std::vector<size_t> members;  ///< indices into the shards, which are the same in every step
    WholeMatrices matrices;
  };

  void form_cohorts(const std::vector<ParameterShard>& shards, parallel::World& world) {
    std::vector<size_t> left;
    for (size_t i = 0; i < shards.size(); ++i) {
      if (takes_muon(*shards[i].parameter)) left.push_back(i);
    }
    while (!left.empty()) {
      const ParameterShard& first = shards[left.front()];
      const auto differs = [&](size_t i) {
        return compute_options(shards[i]).dtype() != compute_options(first).dtype() ||
               !WholeMatrices::are_placed_alike(shards[i].weight.spec(), first.weight.spec());
      };
      const auto alike = std::ranges::stable_partition(left, differs);
      std::vector<WholeMatrices::Member> members;
      for (const size_t i : alike) {
        const bool on_gpu = first.weight.local().is_cuda();
        members.push_back({.spec = shards[i].weight.spec(),
                           .cost = whole_matrix_work(*shards[i].parameter, on_gpu).flops_each,
                           .largest_batch = largest_batch(*shards[i].parameter, on_gpu)});
      }
      cohorts_.push_back({.members = {alike.begin(), alike.end()}, .matrices = {members, world}});
      left.erase(alike.begin(), alike.end());
    }
  }

  void update_matrices(const Cohort& cohort, const std::vector<ParameterShard>& shards,
                       const Step& step) const {
    const double gradient_share = (1 - momentum_) * step.gradient_scale;
    for (const size_t i : cohort.members) {
      const ParameterShard& shard = shards[i];
      add_scaled(shard.state[0].local().mul_(momentum_), shard.gradient.local(), gradient_share);
    }
    const at::TensorOptions compute = compute_options(shards[cohort.members.front()]);
    const auto nesterov_direction = [&](WholeMatrices::Index index) {
      const ParameterShard& shard = shards[cohort.members[index.member]];
      return add_scaled(index.within(shard.state[0].local(), shard.weight.box()).mul(momentum_),
                        index.within(shard.gradient.local(), shard.weight.box()), gradient_share)
          .to(compute.dtype());
    };
    const auto orthogonalise = [&](const at::Tensor& whole) {
      const device::Span span("optimizer", "Newton-Schulz ", join(whole.sizes(), "x"));
      return newton_schulz(whole);
    };
    const auto apply = [&](WholeMatrices::Index index, const at::Tensor& direction) {
      descend(shards[cohort.members[index.member]], index, direction, step.lr);
    };
    cohort.matrices.run({.options = compute,
                         .read = nesterov_direction,
                         .transform = orthogonalise,
                         .write = apply});
  }

  void descend(const ParameterShard& shard, WholeMatrices::Index index, const at::Tensor& direction,
               double base_lr) const {
    const ParameterGroup group = group_of(groups_, shard.parameter->name());
    const double lr = base_lr * group.lr_factor;
    const at::Tensor weight = index.within(shard.weight.local(), shard.weight.box());
    add_scaled(weight.mul_(1 - (lr * group.weight_decay.value_or(weight_decay_))), direction,
               -lr * scale_of(*shard.parameter));
    if (shard.compute_copy.defined())
      index.within(shard.compute_copy, shard.weight.box()).copy_(weight);
  }

  /// The default scale makes AdamW's learning rate fit (Liu et al. 2025).
  [[nodiscard]] double scale_of(const nn::Parameter& parameter) const {
    const auto [rows, columns] = std::pair<double, double>(rows_and_columns(parameter));
    return has_original_scale_ ? std::sqrt(std::max(1.0, rows / columns))
                               : 0.2 * std::sqrt(std::max(rows, columns));
  }

  double momentum_;
  bool has_original_scale_;
  double weight_decay_;
  ParameterGroups groups_;
  std::unique_ptr<Optimizer> adamw_;
  std::vector<Cohort> cohorts_;
};

}  // namespace

bool takes_muon(const nn::Parameter& parameter) {
  const std::vector<int64_t>& shape = parameter.shape();
  // A depthwise convolution has three dimensions too, of which one is 1.
  const bool is_stack = shape.size() == 3 && std::min(shape[1], shape[2]) > 1;
  const std::string& name = parameter.name();
  // The experts' biases and the gate of the shared experts are vectors in the shape of a matrix.
  const bool holds_vectors = name.ends_with(".bias") || name.ends_with(".shared_gate.weight");
  return (shape.size() == 2 || is_stack) && parameter.numel() > 0 && name.starts_with("layers.") &&
         name.find("router") == std::string::npos && !holds_vectors;
}

Algorithm muon() {
  io::Key momentum = io::below_one();
  momentum.name = "muon_momentum";
  momentum.value = 0.95;
  momentum.help = "The decay rate of Muon's Nesterov momentum";
  const io::Key scale{.name = "muon_lr_scale",
                      .value = "match_rms_adamw",
                      .help =
                          "Muon's update is scaled by 0.2 sqrt(max(rows, columns)), or with "
                          "original by sqrt(max(1, rows / columns))",
                      .choices = {"match_rms_adamw", "original"}};
  // Muon takes the groups itself, to deal the matrices of all of them out over the ranks together.
  return {.name = "Muon",
          .keys = {momentum, scale},
          .make = std::make_unique<Muon, const Hyperparameters&>,
          .takes_groups = true,
          .supports_bitwise = true,
          .is_meant_for = takes_muon,
          .meant_for = "the matrices named layers.*"};
}

}  // namespace meshtrain::optim
