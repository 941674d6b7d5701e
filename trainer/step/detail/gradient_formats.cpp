#include "trainer/step/detail/gradient_formats.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "nn/attention_core.h"
#include "nn/embedding.h"
#include "nn/lm_head.h"

namespace meshtrain::trainer {
namespace {

int64_t most_heads(nn::Model& model) {
  int64_t most = 1;
  for (const nn::Module* module : model.modules()) {
    if (const auto* core = dynamic_cast<const nn::AttentionCore*>(module))
      most = std::max(most, core->heads().query);
  }
  return most;
}

}  // namespace

// A rare token's row is far smaller than the others of its matrix, and a vector has a term from
// every token. Those take a second limb.
void sum_gradients_in_fixed_point(nn::Model& model) {
  for (nn::Parameter* parameter : model.parameters())
    parameter->sum_in_fixed_point(parameter->shape().size() == 1 ? 2 : 1);
  for (nn::Module* module : model.modules()) {
    if (const auto* embedding = dynamic_cast<nn::Embedding*>(module))
      embedding->weight().sum_in_fixed_point(2);
    if (const auto* head = dynamic_cast<nn::LmHead*>(module)) head->weight().sum_in_fixed_point(2);
  }
}

bool has_fixed_point_gradients(const nn::Model& model) {
  return std::ranges::any_of(model.parameters(), &nn::Parameter::gradient_limbs);
}

void reset_gradient_formats(nn::Model& model, const Batches& batches) {
  using kernels::FixedPoint;
  const std::vector<int64_t> runs = kernels::token_runs(1, batches.seq_len());
  // Room for a mean gradient of 8 over a run of tokens. A second limb can spare more.
  const int exponent = static_cast<int>(std::bit_width(static_cast<uint64_t>(runs[0] - 1))) + 3;
  constexpr int kExponentWithTwoLimbs = 16;
  const auto of_matrix = FixedPoint::for_terms(batches.samples() * std::ssize(runs), exponent, 1);
  // A tied weight has terms from both ends of the model, and a norm of heads has one from each.
  const auto of_vocabulary = FixedPoint::for_terms(2 * batches.tokens(), kExponentWithTwoLimbs, 2);
  const auto of_vector =
      FixedPoint::for_terms(most_heads(model) * batches.tokens(), kExponentWithTwoLimbs, 2);
  for (nn::Parameter* parameter : model.parameters()) {
    const FixedPoint& wide = parameter->shape().size() == 1 ? of_vector : of_vocabulary;
    *parameter->fixed_point() = parameter->gradient_limbs() == 1 ? of_matrix : wide;
  }
}

std::optional<std::string> refit_gradient_formats(const nn::Model& model,
                                                  const parallel::Group& everyone) {
  const std::vector<nn::Parameter*> parameters = model.parameters();
  std::vector<float> own;
  own.reserve(parameters.size());
  for (nn::Parameter* parameter : parameters) own.push_back(parameter->fixed_point()->largest_term);
  const at::Tensor largest = everyone.stack(at::tensor(own)).amax(0);
  const bool is_finite = largest.isfinite().all().item<bool>();
  std::optional<std::string> first;
  for (size_t i = 0; i < parameters.size(); ++i) {
    kernels::FixedPoint& format = *parameters[i]->fixed_point();
    format.largest_term = largest.const_data_ptr<float>()[i];
    if (!is_finite || !(format.has_overflowed() || format.is_too_coarse())) continue;
    format.exponent = std::ilogb(format.largest_term) + 1;
    if (!first) first = parameters[i]->name();
  }
  return first;
}

}  // namespace meshtrain::trainer
