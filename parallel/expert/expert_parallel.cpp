#include "parallel/expert/expert_parallel.h"

#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include "diagnostics/error.h"
#include "nn/mixture_of_experts.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::parallel {
namespace {

class AllToAllExchange final : public nn::ExpertExchange {
 public:
  explicit AllToAllExchange(Group group) : group_(std::move(group)) {}

  [[nodiscard]] int size() const override { return group_.size(); }
  [[nodiscard]] int rank() const override { return group_.rank(); }
  [[nodiscard]] at::Tensor stack(const at::Tensor& local) const override {
    return group_.stack(local);
  }

  [[nodiscard]] std::function<nn::Tensors()> start_all_to_all(
      const nn::Tensors& matrices, const std::vector<int64_t>& sent,
      const std::vector<int64_t>& received) const override {
    nn::Tensors results;
    results.reserve(matrices.size());
    for (const at::Tensor& matrix : matrices)
      results.push_back(matrix.new_empty({c10::sum_integers(received), matrix.size(1)}));
    return
        [results, wait = group_.all_to_all(by_rank(matrices, sent), by_rank(results, received))] {
          wait();
          return results;
        };
  }

 private:
  static std::vector<Message> by_rank(const nn::Tensors& matrices,
                                      const std::vector<int64_t>& rows) {
    std::vector<Message> messages;
    for (const at::Tensor& matrix : matrices) {
      int peer = 0;
      for (const at::Tensor& part : matrix.split_with_sizes(rows))
        messages.push_back({.tensor = part, .peer = peer++});
    }
    return messages;
  }

  Group group_;
};

std::shared_ptr<const nn::ExpertExchange> connect(World& world, const DeviceMesh& mesh) {
  if (mesh.size() == 1) return nullptr;
  const Group group = group_of(world, mesh, "ep");
  auto exchange = std::make_shared<AllToAllExchange>(group);
  // NCCL connects two ranks, and takes buffers for that, at the first message between them.
  if (world.streams().concurrent && group.traffic().bytes_sent == 0) {
    const std::vector<int64_t> one_each(group.size(), 1);
    const at::Tensor greetings = at::zeros({group.size(), 1 << 20}, world.streams().device);
    exchange->start_all_to_all({greetings}, one_each, one_each)();
  }
  return exchange;
}

void place_experts(nn::Experts& experts, const DeviceMesh& mesh, TensorParallel& parallel) {
  const DeviceMesh split = mesh.slice({"ep", "etp"});
  const int shards = mesh.slice({"efsdp"}).size();
  // FSDP shards by experts only where they divide evenly, or some ranks would hold only padding.
  const bool by_experts = experts.w1().weight().shape()[0] % (int64_t{split.size(0)} * shards) == 0;
  const auto place = [&](const nn::Parameter& stack, std::optional<int> hidden_dim) {
    const Placement over_etp = hidden_dim ? Placement(Shard{*hidden_dim}) : Replicate{};
    parallel.layouts.emplace(&stack,
                             ParameterLayout{.spec = {split, {Shard{0}, over_etp}, stack.shape()},
                                             .partial_gradient = !hidden_dim,
                                             .data_mesh = mesh.slice({"dp_replicate", "efsdp"}),
                                             .shard_dim = by_experts || shards == 1 ? 0 : 1});
  };
  const auto place_factors = [&](const nn::ProjectionSlot& slot, int hidden_dim) {
    for (const nn::Factor& factor : slot.factors())
      place(*factor.parameter,
            factor.shares(hidden_dim) ? std::optional(hidden_dim) : std::nullopt);
  };
  place_factors(experts.w1(), 1);
  place_factors(experts.w3(), 1);
  place_factors(experts.w2(), 2);
  if (const auto& biases = experts.biases()) {
    place(*biases->w1, 1);
    place(*biases->w3, 1);
    place(*biases->w2, std::nullopt);
  }
  const bool splits_features = split.size(1) > 1;
  if (splits_features &&
      mesh.slice({"etp"}).ranks_with(parallel.rank) != parallel.mesh.ranks_with(parallel.rank)) {
    throw Error("the experts' mesh ", mesh, " must have an etp of 1, or the ranks of tp");
  }
  experts.set_strategy({.ranks = connect(*parallel.world, mesh.slice({"ep"})),
                        .tokens = splits_features ? parallel.tokens : nn::ExchangeSlot(),
                        .adds_output_bias = !splits_features || parallel.group.rank() == 0});
}

}  // namespace

Style expert_parallel() {
  return [](nn::Module& module, TensorParallel& parallel) {
    auto* layer = dynamic_cast<nn::MixtureOfExperts*>(&module);
    if (layer == nullptr)
      throw Error("the plan's style for ", module.name(), " needs a MixtureOfExperts");
    nn::Router& router = layer->router();
    sequence_parallel()(router, parallel);
    router.set_token_part(parallel.group.rank());
    router.add_sample_split(
        [group = parallel.group](const at::Tensor& counts) { group.all_reduce(counts)(); });
    if (parallel.options.expert_mesh) {
      place_experts(layer->experts(), *parallel.options.expert_mesh, parallel);
    } else {
      sequence_parallel()(layer->experts(), parallel);
    }
  };
}

}  // namespace meshtrain::parallel
