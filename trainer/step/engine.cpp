#include "trainer/step/engine.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "device/memory.h"
#include "device/transfer.h"
#include "diagnostics/stopwatch.h"
#include "optim/schedule.h"
#include "trainer/setup/model_sizes.h"
#include "trainer/setup/parallelize.h"

namespace meshtrain::trainer {
namespace {

parallel::ShardedModel shard(nn::Model& model, const Config& config, parallel::World& world,
                             const parallel::PipelinePlan& plan, const at::TensorOptions& compute) {
  const parallel::DeviceMesh mesh = Layout::of(config).mesh();
  const parallel::Layouts layouts = split_units(model, config, world);
  // Context-parallel ranks see different tokens, so for the weights they are data-parallel ranks.
  const parallel::DeviceMesh data_mesh =
      mesh.flatten({"dp_shard", "cp"}, "fsdp").slice({"dp_replicate", "fsdp"});
  parallel::FsdpOptions options = fsdp_options(config);
  options.compute = compute;
  return {
      model,  layouts, world, data_mesh, plan.stages_of(mesh.slice({"pp"}).index_of(world.rank())),
      options};
}

/// Each rank's float64 scalars, and then its values from the host, as [values, ranks] on the host.
/// This is the one place in a step where the host waits for a GPU.
at::Tensor from_every_rank(const parallel::Group& group, const std::vector<at::Tensor>& scalars,
                           std::vector<double> from_host = {}) {
  const at::Tensor others = at::from_blob(from_host.data(), {std::ssize(from_host)}, at::kDouble);
  const at::Tensor own =
      at::cat({at::stack(scalars), device::upload(others, scalars.at(0).device())});
  return group.stack(own).cpu().t();
}

std::vector<double> to_vector(const at::Tensor& values) {
  const at::Tensor dense = values.cpu().contiguous();
  const std::span elements(dense.const_data_ptr<double>(), dense.numel());
  return {elements.begin(), elements.end()};
}

double squared_norm(const parallel::DTensor& tensor) {
  return kernels::sum_of_squares({tensor.local()}).item<double>();
}

}  // namespace

Engine::Engine(const Config& config, parallel::World& world, const at::TensorOptions& compute)
    : config_(config),
      world_(&world),
      mesh_(Layout::of(config).mesh()),
      model_(build_model(config.model)),
      plan_(plan_pipeline(config, *model_)),
      sharded_(shard(*model_, config, world, plan_, compute)),
      batches_(Batches::of_step(config, world.rank())),
      pipeline_(plan_, *model_, sharded_, world, mesh_.slice({"pp"}), Layout::of(config).tp),
      optimizer_(sharded_, config.optimizer),
      everyone_(world.everyone("step totals")) {}

parallel::StateDict Engine::state_dict(StateParts parts, StateUse use) const {
  parallel::StateDict state;
  for (size_t i = 0; i < sharded_.parameters().size(); ++i) {
    const parallel::ShardedParameter& sharded = sharded_.parameters()[i];
    if (use == StateUse::kSave && pipeline_.is_mirror(*sharded.parameter)) continue;
    const std::string& name = sharded.parameter->name();
    state.emplace(kModelPrefix + name, sharded.weight);
    if (parts == StateParts::kModel) continue;
    const Optimizer::Moments moments = optimizer_.moments(i);
    state.emplace("optimizer/exp_avg/" + name, moments.exp_avg);
    state.emplace("optimizer/exp_avg_sq/" + name, moments.exp_avg_sq);
  }
  return state;
}

// Each element counts once, on the first of the ranks that hold it.
bool Engine::counts_here(const parallel::ShardedParameter& sharded) const {
  return sharded.gradient.spec().replica_index(world_->rank()) == 0 &&
         !pipeline_.is_mirror(*sharded.parameter);
}

at::Tensor Engine::own_sum_of_squares() const {
  std::vector<at::Tensor> counted;
  for (const parallel::ShardedParameter& sharded : sharded_.parameters()) {
    if (counts_here(sharded)) counted.push_back(sharded.gradient.local());
  }
  return counted.empty() ? at::zeros({}, sharded_.compute().dtype(at::kDouble))
                         : kernels::sum_of_squares(counted);
}

// All ranks of a tensor-parallel group compute the same loss.
at::Tensor Engine::own_share_of(const at::Tensor& loss) const {
  return mesh_.slice({"tp"}).index_of(world_->rank()) == 0 ? loss : loss.new_zeros({});
}

StepTotals Engine::compute_gradients(const ReadSample& read,
                                     const std::function<int()>& stop_signal) {
  const Stopwatch working;
  const double waited_before = world_->traffic("").seconds_waited;
  BytesByAxis sent_before = bytes_sent(*world_);
  double data_seconds = 0;
  at::Tensor loss;
  sharded_.clear_gradients();
  for (int64_t pass = 0; pass < batches_.passes(); ++pass) {
    const Stopwatch reading;
    const std::vector<nn::MicroBatch> batches = batches_.read_pass(pass, read, device());
    data_seconds += reading.seconds();
    if (pass == 0 && world_->streams().concurrent) {
      pipeline_.warm_up(batches.front(), nn::Gradients::kOn);
      sent_before = bytes_sent(*world_);
    }
    const at::Tensor sum = pipeline_.train(batches, pass + 1 == batches_.passes());
    loss = pass == 0 ? sum : loss.add_(sum);
  }
  pipeline_.finish_gradients();

  const double waited = world_->traffic("").seconds_waited - waited_before;
  std::vector<double> figures{
      static_cast<double>(device::peak_memory_bytes(device())), data_seconds, waited,
      static_cast<double>(stop_signal ? stop_signal() : 0), working.seconds() - waited};
  const bool first_of_stage = world_->rank() % (mesh_.size() / mesh_.size(0)) == 0;
  const BytesByAxis sent = bytes_sent(*world_);
  for (size_t axis = 0; axis < sent.size(); ++axis) {
    figures.push_back(first_of_stage ? static_cast<double>(sent.at(axis) - sent_before.at(axis))
                                     : 0);
  }
  const at::Tensor all =
      from_every_rank(everyone_, {own_share_of(loss), own_sum_of_squares()}, figures);
  const at::Tensor sums = all.sum(1);
  const at::Tensor maxima = all.amax(1);
  const auto tokens = static_cast<double>(tokens_per_step());
  StepTotals totals{.loss = sums[0].item<double>() / tokens,
                    .grad_norm = std::sqrt(sums[1].item<double>()) / tokens,
                    .memory_bytes = maxima[2].item<double>(),
                    .data_seconds = maxima[3].item<double>(),
                    .communication_seconds = maxima[4].item<double>(),
                    .stop_signal = maxima[5].item<int>()};
  for (int axis = 0; axis < kAxisCount; ++axis)
    totals.bytes_sent.at(axis) = maxima[7 + axis].item<int64_t>();
  totals.busy_seconds = to_vector(all[6]);
  return totals;
}

void Engine::update(int64_t step, const StepTotals& totals) {
  const auto span = world_->trace().span(Trace::Kind::kWork, "optimizer", "optimizer");
  const double clip = std::min(1.0, config_.training.max_norm / (totals.grad_norm + 1e-6));
  optimizer_.step(step, learning_rate(config_, step),
                  clip / static_cast<double>(tokens_per_step()));
}

double Engine::evaluate(const Batches& batches, const ReadSample& read) {
  double sum = 0;
  for (int64_t pass = 0; pass < batches.passes(); ++pass) {
    const std::vector<nn::MicroBatch> micro_batches = batches.read_pass(pass, read, device());
    if (world_->streams().concurrent) pipeline_.warm_up(micro_batches.front(), nn::Gradients::kOff);
    const at::Tensor own = own_share_of(pipeline_.evaluate(micro_batches));
    // Meeting after each pass keeps a rank from running so far ahead that its wait times out.
    sum += from_every_rank(everyone_, {own}).sum().item<double>();
  }
  return sum / static_cast<double>(batches.tokens());
}

std::vector<double> Engine::sum_over_shards(const Measure& measure) const {
  std::map<const nn::Parameter*, double> own;
  for (const parallel::ShardedParameter& sharded : sharded_.parameters()) {
    if (counts_here(sharded) && sharded.weight.local().numel() > 0) {
      own[sharded.parameter] = measure(sharded);
    }
  }
  std::vector<double> values;
  for (const nn::Parameter* parameter : model_->parameters()) values.push_back(own[parameter]);
  const at::Tensor sums =
      device::upload(at::from_blob(values.data(), {std::ssize(values)}, at::kDouble), device());
  everyone_.all_reduce(sums)();
  return to_vector(sums);
}

std::vector<NamedNorm> Engine::gradient_norms() const {
  const std::vector<double> squares = sum_over_shards(
      [](const parallel::ShardedParameter& sharded) { return squared_norm(sharded.gradient); });
  std::vector<NamedNorm> norms;
  for (const nn::Parameter* parameter : model_->parameters()) {
    norms.push_back({.name = parameter->name(), .norm = std::sqrt(squares[norms.size()])});
  }
  return norms;
}

std::optional<std::string> Engine::first_non_finite_weight() const {
  const std::vector<double> bad = sum_over_shards([](const parallel::ShardedParameter& sharded) {
    // The norm is the quick look, but finite weights can overflow it.
    const bool finite = std::isfinite(squared_norm(sharded.weight)) ||
                        sharded.weight.local().isfinite().all().item<bool>();
    return finite ? 0.0 : 1.0;
  });
  const auto first = std::ranges::find_if(bad, [](double shards) { return shards > 0; });
  if (first == bad.end()) return std::nullopt;
  return model_->parameters()[first - bad.begin()]->name();
}

}  // namespace meshtrain::trainer
