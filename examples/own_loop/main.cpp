// A training loop of your own on meshtrain's libraries. `own_loop FSDP TP` trains it on that
// mesh, and prints each step's loss and nothing else.

#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>

#include <iostream>

#include "device/threads.h"
#include "diagnostics/error.h"
#include "nn/nn.h"
#include "parallel/parallel.h"
#include "trainer/optimizer.h"

namespace {

using namespace meshtrain;

constexpr int64_t kVocabulary = 101;
constexpr int64_t kWidth = 48;
constexpr int64_t kSamples = 12;
constexpr int64_t kLength = 24;

class Input final : public nn::Unit {
 public:
  using Unit::Unit;
  at::Tensor forward(nn::Tape& tape, const at::Tensor& /*stream*/) override {
    return embedding_.forward(tape);
  }

 private:
  nn::Embedding embedding_{*this, "embedding", kVocabulary, kWidth, nn::Init::normal(1)};
};

class Block final : public nn::Unit {
 public:
  using Unit::Unit;
  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    // Any ATen operation may stand between the leaves.
    const at::Tensor hidden = at::gelu(up_.forward(tape, norm_.forward(tape, stream)));
    return down_.forward(tape, hidden, stream);
  }

 private:
  nn::RMSNorm norm_{*this, "norm", kWidth, 1e-5};
  nn::Linear up_{*this, "up", kWidth, 3 * kWidth, nn::Init::normal(0.1)};
  nn::Linear down_{*this, "down", 3 * kWidth, kWidth, nn::Init::normal(0.1)};
};

class Output final : public nn::Unit {
 public:
  using Unit::Unit;
  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    return head_.forward(tape, stream);
  }

 private:
  nn::LmHead head_{*this, "head", kWidth, kVocabulary, nn::Init::normal(0.1)};
};

parallel::Plan plan() {
  return {{"input.embedding", parallel::vocabulary_parallel_embedding()},
          {"blocks.*.norm", parallel::sequence_parallel()},
          {"blocks.*.up", parallel::colwise()},
          {"blocks.*.down", parallel::rowwise()},
          {"output.head", parallel::vocabulary_parallel_loss()}};
}

/// This rank's samples of a step. Each token is followed by one that depends on it alone.
nn::MicroBatch samples(int64_t step, const parallel::Group& data_ranks) {
  const at::Tensor all = at::arange(kSamples * kLength).mul(step).remainder(kVocabulary);
  const at::Tensor own =
      all.view({kSamples, kLength}).tensor_split(data_ranks.size()).at(data_ranks.rank());
  return {.tokens = own,
          .targets = own.mul(7).add(3).remainder(kVocabulary),
          .positions = at::arange(kLength)};
}

void train(parallel::World& world, const parallel::DeviceMesh& mesh) {
  nn::Model model(kWidth);
  model.add_unit<Input>("input");
  model.add_unit<Block>("blocks.0");
  model.add_unit<Block>("blocks.1");
  model.add_unit<Output>("output");

  const parallel::UnitRange units{.begin = 0, .end = model.unit_count()};
  const parallel::Layouts layouts =
      parallel::apply_plan(plan(), model, world, mesh.slice({"tp"}), /*loss_parallel=*/true);
  parallel::ShardedModel sharded(model, layouts, world, mesh.slice({"fsdp"}), {units}, {});
  sharded.initialize(/*seed=*/0);
  trainer::Optimizer optimizer(sharded, {});
  const parallel::Group data_ranks = parallel::group_of(world, mesh.slice({"fsdp"}), "loss");

  // Losses and gradients are sums over the tokens.
  constexpr double kPerToken = 1.0 / (kSamples * kLength);
  for (int64_t step = 1; step <= 20; ++step) {
    nn::Tape tape(samples(step, data_ranks), nn::Gradients::kOn);
    sharded.clear_gradients();
    sharded.forward(units, tape, {});
    sharded.backward(units, tape, {}, parallel::Reduce::kShardsAndReplicas);
    sharded.finish_gradients();
    optimizer.step(step, /*lr=*/0.01, kPerToken);
    data_ranks.all_reduce(tape.loss())();
    if (world.rank() == 0) std::cout << tape.loss().item<double>() * kPerToken << '\n';
  }
  world.everyone("end").barrier();
}

int run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 3) throw InputError("usage: own_loop FSDP TP");
  const parallel::DeviceMesh mesh({{.name = "fsdp", .size = std::stoi(arguments[1])},
                                   {.name = "tp", .size = std::stoi(arguments[2])}});
  const auto launch = parallel::LaunchEnvironment::read();
  if (!launch) {
    const parallel::Outcome outcome = parallel::launch_ranks(mesh.size(), arguments);
    if (!outcome.error.empty()) throw Error(outcome.error);
    return outcome.status;
  }
  device::set_thread_count(1);
  parallel::World world(launch->rank, launch->world_size, parallel::meet(*launch, {}).connect);
  train(world, mesh);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
