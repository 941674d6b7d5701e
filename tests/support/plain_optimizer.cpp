#include "tests/support/plain_optimizer.h"

#include <ATen/ops/linalg_svd.h>
#include <fnmatch.h>

#include <cmath>

namespace meshtrain::test {

at::Tensor plain_newton_schulz(const at::Tensor& matrix) {
  auto [left, values, right] = at::linalg_svd(matrix.to(at::kDouble), /*full_matrices=*/false);
  values = values.div(values.norm(2, -1, /*keepdim=*/true).clamp_min(1e-7));
  for (int step = 0; step < 5; ++step) {
    values = values.mul(3.4445).sub(values.pow(3), 4.7750).add(values.pow(5), 2.0315);
  }
  return left.mul(values.unsqueeze(-2)).matmul(right);
}

optim::GroupKeys PlainOptimizer::group_of(const std::string& name) const {
  for (const optim::GroupKeys& group : keys_.groups) {
    if (::fnmatch(group.match.c_str(), name.c_str(), 0) == 0) return group;
  }
  return {};
}

bool PlainOptimizer::is_frozen(const std::string& name) const {
  return group_of(name).frozen == true;
}

bool PlainOptimizer::uses_muon(const std::string& name, const at::Tensor& weight) const {
  return keys_.name == "Muon" && name.starts_with("layers.") && weight.dim() >= 2 &&
         !name.ends_with("gate.weight") && !name.ends_with("conv.weight") &&
         !name.ends_with("bias");
}

at::Tensor PlainOptimizer::updated(const std::string& name, const at::Tensor& weight,
                                   const at::Tensor& gradient, int64_t step) {
  if (is_frozen(name)) return weight;
  const double lr = keys_.lr * group_of(name).lr_factor.value_or(1);
  const at::Tensor decayed =
      weight.to(at::kDouble)
          .mul(1 - (lr * group_of(name).weight_decay.value_or(keys_.weight_decay)));
  at::Tensor& mean = means_.try_emplace(name, gradient.mul(0)).first->second;
  if (uses_muon(name, weight)) {
    const double momentum = std::get<double>(keys_.algorithm_keys.at("muon_momentum"));
    mean = mean.lerp(gradient, 1 - momentum);
    const auto rows = static_cast<double>(weight.size(-2));
    const auto columns = static_cast<double>(weight.size(-1));
    const double scale = keys_.algorithm_keys.at("muon_lr_scale") == io::Value("original")
                             ? std::sqrt(std::max(1.0, rows / columns))
                             : 0.2 * std::sqrt(std::max(rows, columns));
    return decayed.sub(plain_newton_schulz(gradient.lerp(mean, momentum)), lr * scale);
  }
  at::Tensor& square = squares_.try_emplace(name, gradient.mul(0)).first->second;
  mean = mean.lerp(gradient, 1 - keys_.beta1);
  square = square.lerp(gradient.square(), 1 - keys_.beta2);
  const at::Tensor deviation = square.div(1 - std::pow(keys_.beta2, step)).sqrt();
  return decayed.sub(mean.div(deviation.add(keys_.eps)), lr / (1 - std::pow(keys_.beta1, step)));
}

}  // namespace meshtrain::test
