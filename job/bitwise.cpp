#include <numeric>

#include "diagnostics/error.h"
#include "job/step_spec.h"
#include "models/delta_net.h"

namespace meshtrain::job {
namespace {

template <class... Parts>
void refuse_if(bool is_so, const Parts&... what_and_remedy) {
  if (!is_so) return;
  throw InputError("training.bitwise does not cover ", what_and_remedy...,
                   ", or turn training.bitwise off");
}

}  // namespace

int bitwise_pieces(const StepSpec& step) {
  constexpr int64_t kMostPieces = 8;
  if (!step.compute.bitwise) return 0;
  return static_cast<int>(std::gcd(step.model.sizes.n_kv_heads, kMostPieces));
}

void check_bitwise(const StepSpec& step) {
  if (!step.compute.bitwise) return;
  constexpr const char* kCovered = ". Use a dense model such as llama3, qwen3 or gemma3_text";
  refuse_if(models::common::has_delta_net(step.model.sizes),
            "Gated DeltaNet (model.linear_pattern)", kCovered);
  refuse_if(step.model.has_experts, "experts (model.num_experts)", kCovered);
  const models::ModelSizes& sizes = step.model.sizes;
  refuse_if(sizes.qk_norm == "projection", R"(model.qk_norm = "projection". Set it to "head")");
  refuse_if(sizes.attention_gate, "model.attention_gate. Unset it");
  refuse_if(sizes.attention_sinks, "model.attention_sinks. Unset it");
  refuse_if(!step.model.support.bitwise, "model.name = \"", step.model.keys.name,
            "\", whose layers do not all declare that they support it", kCovered);
  refuse_if(!step.optimizer.algorithm.supports_bitwise, "optimizer.name = \"",
            step.optimizer.keys.name, "\". Use AdamW or Muon");
  refuse_if(
      step.compute.device == DeviceKind::kCuda,
      R"(GPUs, whose GEMMs add in an order that changes with their shape. Set job.device = "cpu")");
  refuse_if(step.model.keys.attention_backend == "math",
            R"(model.attention_backend = "math". Set it to "flash")");
  refuse_if(step.compute.kernels != KernelChoice::kAuto,
            R"(debug.kernels other than "auto". Set it to that)");
  const Layout& layout = step.mesh.layout;
  refuse_if(layout.cp > 1, "parallelism.context_parallel_degree = ", layout.cp, ". Set it to 1");
  const int pieces = bitwise_pieces(step);
  std::vector<int> degrees;
  for (int tp = 1; tp <= pieces; tp *= 2) degrees.push_back(tp);
  refuse_if(pieces % layout.tp != 0, "parallelism.tensor_parallel_degree = ", layout.tp,
            ". It must divide both 8 and model.n_kv_heads = ", step.model.sizes.n_kv_heads,
            ". Set it to ", degrees.size() > 1 ? "one of " : "", join(degrees));
}

}  // namespace meshtrain::job
