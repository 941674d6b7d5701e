#include "nn/model.h"

namespace meshtrain::nn {
namespace {

int64_t count_elements(const Module& module) {
  int64_t count = 0;
  for (const Parameter* parameter : module.parameters()) count += parameter->numel();
  return count;
}

}  // namespace

int64_t Model::parameter_count() const { return count_elements(*this); }

int64_t Model::flops_per_token(int64_t seq_len) const {
  int64_t flops = 0;
  for (const auto& unit : units_) flops += unit->flops_per_token(seq_len);
  return flops;
}

int64_t weight_flops_per_token(const Module& module) { return 6 * count_elements(module); }

}  // namespace meshtrain::nn
