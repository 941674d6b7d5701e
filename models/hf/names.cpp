#include "models/hf/names.h"

#include <ATen/ops/arange.h>

namespace meshtrain::models {

std::vector<HfName> usual_hf_expert_names() {
  return {{"moe.router.gate.weight", "mlp.gate.weight"},
          {"moe.experts.w1", "mlp.experts.*.gate_proj.weight"},
          {"moe.experts.w3", "mlp.experts.*.up_proj.weight"},
          {"moe.experts.w2", "mlp.experts.*.down_proj.weight"}};
}

at::Tensor hf_rotary_rows(int64_t rows, int64_t head_dim) {
  return at::arange(rows, at::kLong).view({-1, 2, head_dim / 2}).transpose(1, 2).flatten();
}

}  // namespace meshtrain::models
