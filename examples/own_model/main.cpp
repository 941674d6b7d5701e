// A model and an optimizer of your own in the whole of meshtrain. This program has all of its
// commands, so it trains on any mesh, saves, resumes, plans and samples:
//
//   own_model train config.toml --nproc 4 --parallelism.tensor_parallel_degree=2

#include "apps/train/command_line.h"
#include "models/models.h"
#include "nn/nn.h"
#include "parallel/parallel.h"

namespace {

using namespace meshtrain;
using models::ModelSizes;

constexpr nn::Init kInit{.std = 0.1};

class Input final : public nn::Unit {
 public:
  Input(nn::Module& model, const ModelSizes& sizes)
      : Unit(model, "input"), embedding_(*this, "embedding", sizes.vocab_size, sizes.dim, kInit) {}
  at::Tensor forward(nn::Tape& tape, const at::Tensor& /*stream*/) override {
    return embedding_.forward(tape);
  }

 private:
  nn::Embedding embedding_;
};

/// An ordinary block, made of the library's layers.
class AttentionBlock final : public nn::Unit {
 public:
  AttentionBlock(nn::Module& model, int64_t index, const models::common::BlockSettings& settings)
      : Unit(model, "layers." + std::to_string(index)),
        norm_(*this, "norm", settings.sizes.dim, settings.sizes.norm_eps),
        attention_(*this, settings) {}
  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    return stream.add(attention_.forward(tape, norm_.forward(tape, stream)));
  }

 private:
  nn::RMSNorm norm_;
  models::common::Attention attention_;
};

/// A block unlike the others, in plain ATen: each token takes a soft mixture of experts.
class Mixer final : public nn::Unit {
 public:
  Mixer(nn::Module& model, int64_t dim, int64_t experts, double z_weight)
      : Unit(model, "mixer"),
        router_(&add_parameter("router", {dim, experts}, kInit)),
        experts_(&add_parameter("experts", {experts, dim, dim}, kInit)),
        mean_(&add_buffer("mean", {dim}, nn::Init::zeros(), follow_mean)),
        projection_(*this, "projection", dim, dim, kInit),
        z_loss_(*this, "z_loss", z_weight) {
    router_->keep_in_float32();
    projection_.freeze();
  }

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    tape.accumulate(*mean_, stream.sum(0, /*keepdim=*/false, at::kFloat));
    const at::Tensor logits = stream.to(at::kFloat).sub(mean_->value()).mm(tape.use(*router_));
    z_loss_.add(tape, logits.logsumexp(1).square().sum());
    const at::Tensor outputs = stream.matmul(tape.use(*experts_)).tanh();  // [experts, tokens, dim]
    const at::Tensor gates = logits.softmax(1).t().unsqueeze(2).to(stream.scalar_type());
    return projection_.forward(tape, outputs.mul(gates).sum(0), /*residual=*/stream);
  }

 private:
  /// Runs once a step, with the sum over the tokens of all ranks.
  static void follow_mean(const at::Tensor& mean, const at::Tensor& sum, int64_t tokens) {
    mean.lerp_(sum.div(tokens).to(at::kFloat), 0.1);
  }

  nn::Parameter* router_;
  nn::Parameter* experts_;
  nn::Buffer* mean_;
  nn::Linear projection_;
  nn::LossTerm z_loss_;
};

class Output final : public nn::Unit {
 public:
  Output(nn::Module& model, const ModelSizes& sizes)
      : Unit(model, "output"), head_(*this, "head", sizes.dim, sizes.vocab_size, kInit) {}
  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    return head_.forward(tape, stream);
  }

 private:
  nn::LmHead head_;
};

std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend) {
  auto model = std::make_unique<nn::Model>(sizes.dim);
  const auto rope = std::make_shared<nn::Rope>(sizes.head_dim, sizes.rope_theta, nn::RopeScaling{});
  const models::common::BlockSettings settings{sizes, kInit, rope, backend};
  model->add_unit<Input>(sizes);
  for (int64_t i = 0; i < sizes.n_layers; ++i) model->add_unit<AttentionBlock>(i, settings);
  model->add_unit<Mixer>(sizes.dim, sizes.own.integer("experts"), sizes.own.real("z_loss"));
  model->add_unit<Output>(sizes);
  return model;
}

/// How tensor parallelism splits each module. The other axes need nothing.
parallel::Plan plan(const ModelSizes& sizes) {
  return {{"input.embedding", parallel::vocabulary_parallel_embedding()},
          {"layers.*.norm", parallel::sequence_parallel()},
          {"layers.*.attention.wq", parallel::colwise()},
          {"layers.*.attention.w[kv]", parallel::key_value_heads(models::common::heads_of(sizes))},
          {"layers.*.attention.core", parallel::split_heads()},
          {"layers.*.attention.wo", parallel::rowwise()},
          {"mixer", parallel::sequence_parallel()},
          {"output.head", parallel::vocabulary_parallel_loss()}};
}

/// RMSProp (Tieleman and Hinton 2012). It treats each element alone, so it works on shards as is.
class RmsProp final : public optim::Optimizer {
 public:
  explicit RmsProp(const optim::Hyperparameters& keys)
      : alpha_(keys.own.real("alpha")), eps_(keys.eps), weight_decay_(keys.weight_decay) {}
  [[nodiscard]] std::vector<optim::StateSpec> state_of(const nn::Parameter&) const override {
    return {{.name = "square_avg"}};
  }
  void update(const std::vector<optim::ParameterShard>& shards, const optim::Step& step) override {
    for (const optim::ParameterShard& shard : shards) {
      const at::Tensor& gradient = shard.gradient.local();  // averaged and clipped
      const at::Tensor& square_avg = shard.state[0].local();
      square_avg.mul_(alpha_).addcmul_(gradient, gradient, 1 - alpha_);
      shard.weight.local().mul_(1 - (step.lr * weight_decay_));
      shard.weight.local().addcdiv_(gradient, square_avg.sqrt().add_(eps_), -step.lr);
    }
  }

 private:
  double alpha_;
  double eps_;
  double weight_decay_;
};

}  // namespace

int main(int argc, char** argv) {
  const models::Family mixer{
      .name = "mixer",
      .build = build,
      .plan = plan,
      .keys = {{.name = "experts", .value = 4, .help = "The mixer's experts", .lowest = 1},
               {.name = "z_loss", .value = 0.001, .help = "The weight of the router's z-loss"}}};
  const optim::Algorithm rms_prop{
      .name = "RMSProp",
      .keys = {{"alpha", 0.99, "The decay rate of the mean square", /*lowest=*/0, /*highest=*/1}},
      .make = std::make_unique<RmsProp, const optim::Hyperparameters&>};
  app::run_command_line(argc, argv, {.families = {mixer}, .optimizers = {rms_prop}});
}
