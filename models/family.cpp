#include "models/family.h"

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::models {

std::optional<HfName> Family::find_hf_name(const std::string& parameter) const {
  const bool in_block = parameter.starts_with("layers.");
  const size_t prefix = in_block ? parameter.find('.', parameter.find('.') + 1) + 1 : 0;
  const auto found = std::ranges::find(hf_names, parameter.substr(prefix), &HfName::ours);
  if (found == hf_names.end()) return std::nullopt;
  return HfName{
      .ours = parameter,
      .theirs = concat(in_block ? "model." : "", parameter.substr(0, prefix), found->theirs),
      .rotary = found->rotary};
}

HfName Family::hf_name(const std::string& parameter) const {
  if (const std::optional<HfName> found = find_hf_name(parameter)) return *found;
  throw InputError("the family ", name, " has no Hugging Face name for ", parameter,
                   ", so it cannot be imported or exported. List the names in its hf_names");
}

Family Family::with_hf_experts() const {
  Family sparse = *this;
  if (!hf_with_experts) return sparse;
  sparse.hf_model_type = hf_with_experts->model_type;
  sparse.hf_architecture = hf_with_experts->architecture;
  sparse.hf_defaults = hf_with_experts->defaults;
  sparse.hf_default_head_dim = 0;
  return sparse;
}

}  // namespace meshtrain::models
