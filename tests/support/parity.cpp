#include "tests/support/parity.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <iterator>

#include "checkpoint/model_state.h"
#include "job/parse.h"
#include "job/resolve.h"
#include "tests/support/plain_model.h"
#include "tests/support/plain_optimizer.h"
#include "trainer/meters.h"

namespace meshtrain::test {
namespace {

using job::StepSpec;
using parallel::FullStateDict;
using trainer::ParallelModel;

// With an epsilon of 1 the update follows the gradient's scale, which Adam otherwise hides.
constexpr const char* kSmallConfig = R"(
model = {dim = 24, n_layers = 3, n_heads = 4, n_kv_heads = 2, ffn_hidden_dim = 40, vocab_size = 53}
training = {seq_len = 16, local_batch_size = 2, max_norm = 0.1, steps = 100}
optimizer = {lr = 0.5, eps = 1, weight_decay = 0.01}
lr_scheduler = {warmup_steps = 0, decay_ratio = 0}
activation_checkpoint = {mode = "none"})";

int64_t tokens_of(const StepSpec& spec) { return spec.mesh.batch.global * spec.mesh.batch.seq_len; }

void expect_own_parts(ParallelModel& model, const FullStateDict& whole) {
  for (const auto& [name, weight] : model.sharded().state_dict()) {
    EXPECT_TRUE(identical(weight.local(), own_part(whole.at(name), weight))) << name;
  }
}

double norm_of_trained(const FullStateDict& gradients, const PlainOptimizer& optimizer) {
  double norm = 0;
  for (const auto& [name, gradient] : gradients) {
    if (!optimizer.is_frozen(name)) norm = std::hypot(norm, gradient.norm().item<double>());
  }
  return norm;
}

/// Gives each norm the same gain under every option, and a small one where it ends a branch.
void fit_norms(const models::ModelSizes& sizes, FullStateDict& weights) {
  for (auto& [name, weight] : weights) {
    if (name.ends_with("post_norm.weight")) weight.mul_(0.1);
    // A Gated DeltaNet's own norm always multiplies by its weight.
    if (name.ends_with("norm.weight") && !name.ends_with("core.norm.weight") &&
        sizes.zero_centered_norms)
      weight.sub_(1);
  }
}

/// Checks the weights that this rank holds some of. `clip` scales the mean gradients.
void expect_update(ParallelModel& model, parallel::World& world, PlainOptimizer& optimizer,
                   int64_t step, const FullStateDict& before, const FullStateDict& gradients,
                   double clip) {
  ASSERT_LT(clip, 1) << "clipping must be active";
  for (const parallel::ShardedParameter& sharded : model.sharded().parameters()) {
    const std::string& name = sharded.parameter->name();
    // Newton-Schulz multiplies small singular values by 480, and with them all rounding errors. So
    // it starts from our gradient, which has been checked, and has a tolerance of its own.
    const bool is_muon = optimizer.uses_muon(name, before.at(name)) && !optimizer.is_frozen(name);
    const at::Tensor gradient =
        is_muon ? sharded.gradient.full_tensor(world).to(at::kDouble).div(tokens_of(model.spec()))
                : gradients.at(name);
    const at::Tensor expected = optimizer.updated(name, before.at(name), gradient.mul(clip), step);
    const at::Tensor actual = expected.clone();
    own_part(actual, sharded.weight).copy_(sharded.weight.local());
    const double tolerance = is_muon ? 1e-4 : 2e-6;
    EXPECT_TRUE(close(actual, expected, optimizer.is_frozen(name) ? 0 : tolerance)) << name;
  }
}

/// The balance loss and the loads, and each balancing bias after the step.
void expect_balancing(const StepSpec& spec, const report::Stats& stats, const PlainResult& plain,
                      const FullStateDict& before, const FullStateDict& after) {
  ASSERT_EQ(stats.value(trainer::kExpertLoad).has_value(), !plain.expert_counts.empty());
  if (plain.expert_counts.empty()) return;
  EXPECT_NEAR(value_of(stats, "balance_loss"), plain.balance_loss, 1e-5);
  double worst = 0;
  for (const auto& [name, counts] : plain.expert_counts) {
    worst = std::max(worst, counts.max().div(counts.mean()).item<double>());
    // A frozen router's bias stands still.
    const std::string router = replaced(name, "expert_bias", "router.gate.weight");
    const bool is_frozen = PlainOptimizer(spec.optimizer.keys).is_frozen(router);
    const at::Tensor change =
        counts.mean().sub(counts).sign().mul(is_frozen ? 0 : spec.balancing.bias_rate);
    EXPECT_TRUE(close(after.at(name), before.at(name).add(change).sub(change.mean()), 1e-6))
        << name;
  }
  EXPECT_NEAR(value_of(stats, trainer::kExpertLoad), worst, 1e-9);
}

}  // namespace

at::Tensor own_part(const at::Tensor& whole, const parallel::DTensor& like) {
  return parallel::view_of(whole, parallel::Box::whole(like.spec().shape()), like.box());
}

FullStateDict initial_weights_of_one_rank(const StepSpec& spec) {
  job::MeshKeys keys = spec.mesh.keys;
  job::Layout().write_to(keys);
  parallel::World alone;
  ParallelModel model(spec.on_mesh(keys, spec.mesh.batch, 1), alone, at::kFloat);
  model.sharded().initialize(spec.compute.seed);
  return parallel::full_state_dict(alone, model.sharded().state_dict());
}

job::Config small_config(const std::string& layout, const std::string& flags,
                         const job::Registry& added) {
  std::istringstream words(flags);
  std::vector<std::string> arguments(std::istream_iterator<std::string>{words}, {});
  const job::Registry registry = job::Registry::built_in().with(added);
  job::Config config = job::parse_config(kSmallConfig, "the small config",
                                         job::extract_overrides(arguments, registry), {}, registry);
  job::Layout::parse(layout).write_to(config.mesh);
  return config;
}

StepSpec small_step(const std::string& layout, const std::string& flags,
                    const job::Registry& added) {
  return job::resolve_step(small_config(layout, flags, added),
                           job::Layout::parse(layout).world_size());
}

at::Tensor random_samples(const StepSpec& spec, uint64_t seed) {
  Random random(seed);
  at::Tensor samples = at::empty({spec.mesh.batch.global, spec.mesh.batch.seq_len + 1}, at::kLong);
  const auto highest = static_cast<int>(spec.model.sizes.vocab_size) - 1;
  std::generate_n(samples.data_ptr<int64_t>(), samples.numel(),
                  [&] { return random.between(0, highest); });
  return samples;
}

data::ReadSample reader_of(const at::Tensor& samples) {
  return [samples](int64_t index, std::span<int64_t> into) {
    std::copy_n(samples[index].data_ptr<int64_t>(), into.size(), into.begin());
  };
}

data::Batch batch_of(const ParallelModel& model, const at::Tensor& samples) {
  return data::Batch::read(trainer::training_batch(model.spec(), model.world().rank()),
                           reader_of(samples));
}

double value_of(const report::Stats& stats, const std::string& name) {
  return stats.value(name).value_or(NAN);
}

FullStateDict random_weights(const nn::Model& model, uint64_t seed) {
  Random random(seed);
  FullStateDict weights;
  for (const nn::Parameter* parameter : model.parameters()) {
    const at::Tensor values = random.normal(parameter->shape());
    // Branches stay smaller than the stream, as in a real model. Otherwise a deep, narrow model is
    // so ill-conditioned that rounding its weights to float32 moves its gradients past the
    // tolerance.
    const std::string& name = parameter->name();
    const bool ends_branch =
        name.ends_with("wo.weight") || name.ends_with("w2.weight") || name.ends_with("experts.w2");
    const double gain = ends_branch ? 0.1 : 1;
    double mean = name.ends_with(".bias") ? 0 : 1;
    // A Gated DeltaNet then remembers for tens of tokens, so that its state matters.
    if (name.ends_with("dt_bias")) mean = -4.5;
    weights[name] = values.dim() == 1 ? values.mul(0.3).add(mean)
                                      : values.mul(gain / std::sqrt(values.size(-1)));
  }
  for (const nn::Buffer* buffer : model.buffers()) {
    if (buffer->name().ends_with("expert_bias"))
      weights[buffer->name()] = random.normal(buffer->shape()).mul(0.1);
  }
  return weights;
}

FullStateDict whole_weights(const ParallelModel& model, parallel::World& world) {
  const auto state = model.state_dict(trainer::StateUse::kSave);
  const std::vector<nn::Variable*> parameters = model.model().variables();
  int64_t elements = 0;
  for (const nn::Variable* variable : parameters) elements += variable->numel();
  const at::Tensor flat = at::zeros({elements});
  FullStateDict whole;
  int64_t offset = 0;
  for (const nn::Variable* parameter : parameters) {
    const at::Tensor values = flat.narrow(0, offset, parameter->numel()).view(parameter->shape());
    offset += parameter->numel();
    whole[parameter->name()] = values;
    const auto own = state.find(checkpoint::kModelPrefix + parameter->name());
    if (own != state.end() && own->second.spec().replica_index(world.rank()) == 0) {
      own_part(values, own->second).copy_(own->second.local());
    }
  }
  world.everyone("test").all_reduce(flat)();
  return whole;
}

void expect_gradients(const parallel::ShardedModel& sharded, const FullStateDict& expected,
                      int64_t tokens, double tolerance) {
  for (const parallel::ShardedParameter& parameter : sharded.parameters()) {
    if (parameter.parameter->is_frozen()) continue;
    const std::string& name = parameter.parameter->name();
    const at::Tensor& whole = expected.at(name);
    ASSERT_GT(whole.abs().max().item<double>(), 0) << name;
    // Put into the whole, so that the tolerance goes by the whole gradient's scale.
    const at::Tensor actual = whole.clone();
    own_part(actual, parameter.gradient).copy_(parameter.gradient.local().div(tokens));
    // Softmax ignores a shift of all keys, so but for RoPE the terms of this one cancel, and only
    // rounding is left. Its scale is that of its weight, of which a bias is one more column.
    const auto with_weight = [&](const at::Tensor& gradient) {
      if (!name.ends_with("wk.bias")) return gradient;
      return at::cat(
          {expected.at(name.substr(0, name.size() - 4) + "weight"), gradient.unsqueeze(1)}, 1);
    };
    EXPECT_TRUE(close(with_weight(actual), with_weight(whole), tolerance)) << name;
  }
}

void expect_parity(const StepSpec& spec, parallel::World& world, const ChangeWeights& change) {
  ParallelModel model(spec, world, at::kFloat);
  trainer::measure_expert_load(model);
  trainer::Optimizer optimizer(model);
  model.sharded().initialize(spec.compute.seed);
  expect_own_parts(model, initial_weights_of_one_rank(spec));

  FullStateDict weights = random_weights(model.model(), spec.compute.seed);
  fit_norms(spec.model.sizes, weights);
  if (change) change(weights);
  parallel::load_full_state_dict(model.sharded().state_dict(), weights);
  model.sharded().weights_loaded();
  PlainOptimizer plain_optimizer(spec.optimizer.keys);
  for (int64_t step = 1; step <= 2; ++step) {
    const at::Tensor samples = random_samples(spec, spec.compute.seed + step);
    const PlainResult plain =
        plain_step(spec.model, weights, samples, spec.z_loss, spec.balancing.loss);
    const double norm = norm_of_trained(plain.gradients, plain_optimizer);
    const report::Stats stats = model.forward_backward(batch_of(model, samples));
    EXPECT_NEAR(stats.loss, plain.loss, 1e-5);
    EXPECT_NEAR(stats.grad_norm / norm, 1, 1e-5);
    if (spec.z_loss > 0) {
      EXPECT_NEAR(value_of(stats, "z_loss") / plain.z_loss, 1, 1e-5);
    }
    expect_gradients(model.sharded(), plain.gradients, tokens_of(model.spec()));
    optimizer.step(step, spec.optimizer.keys.lr, stats);
    const FullStateDict updated = whole_weights(model, world);
    expect_update(model, world, plain_optimizer, step, weights, plain.gradients,
                  spec.optimizer.keys.max_norm / (norm + 1e-6));
    expect_balancing(spec, stats, plain, weights, updated);
    expect_own_parts(model, updated);
    weights = updated;
  }
}

}  // namespace meshtrain::test
