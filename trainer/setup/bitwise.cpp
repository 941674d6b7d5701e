#include "trainer/setup/bitwise.h"

#include <numeric>

#include "diagnostics/error.h"
#include "trainer/config/keys.h"
#include "trainer/setup/experts.h"
#include "trainer/setup/layout.h"
#include "trainer/setup/model_sizes.h"

namespace meshtrain::trainer {
namespace {

template <class... Parts>
void refuse_if(bool is_so, const Parts&... what_and_remedy) {
  if (!is_so) return;
  throw InputError("training.bitwise does not cover ", what_and_remedy...,
                   ", or turn training.bitwise off");
}

}  // namespace

int bitwise_pieces(const Config& config) {
  constexpr int64_t kMostPieces = 8;
  if (!config.training.bitwise) return 0;
  return static_cast<int>(std::gcd(sizes_of(config.model).n_kv_heads, kMostPieces));
}

void check_bitwise(const Config& config) {
  if (!config.training.bitwise) return;
  constexpr const char* kCovered = ". Use a dense llama3, mistral, qwen2 or qwen3";
  refuse_if(chosen_entry(config.model) != nullptr, "the added family model.name = \"",
            config.model.name, "\"", kCovered);
  refuse_if(has_experts(config.model), "experts (model.num_experts)", kCovered);
  refuse_if(sizes_of(config.model).has_latent_attention(), "latent attention (model.kv_lora_rank)",
            kCovered);
  refuse_if(chosen_entry(config.optimizer) != nullptr, "the added optimizer.name = \"",
            config.optimizer.name, "\". Use AdamW or Muon");
  refuse_if(
      config.job.device == "cuda",
      R"(GPUs, whose GEMMs add in an order that changes with their shape. Set job.device = "cpu")");
  refuse_if(config.model.attention_backend == "math",
            R"(model.attention_backend = "math". Set it to "flash")");
  refuse_if(config.debug.kernels != "auto", "debug.kernels = \"", config.debug.kernels,
            R"(". Set it to "auto")");
  const Layout layout = Layout::of(config);
  refuse_if(layout.cp > 1, "parallelism.context_parallel_degree = ", layout.cp, ". Set it to 1");
  const int pieces = bitwise_pieces(config);
  std::vector<int> degrees;
  for (int tp = 1; tp <= pieces; tp *= 2) degrees.push_back(tp);
  refuse_if(pieces % layout.tp != 0, "parallelism.tensor_parallel_degree = ", layout.tp,
            ". It must divide both 8 and model.n_kv_heads = ", sizes_of(config.model).n_kv_heads,
            ". Set it to ", degrees.size() > 1 ? "one of " : "", join(degrees));
}

}  // namespace meshtrain::trainer
