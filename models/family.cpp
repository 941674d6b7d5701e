#include "models/family.h"

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::models {

HfName Family::hf_name(const std::string& parameter) const {
  const bool in_block = parameter.starts_with("layers.");
  const size_t prefix = in_block ? parameter.find('.', parameter.find('.') + 1) + 1 : 0;
  const auto found = std::ranges::find(hf_names, parameter.substr(prefix), &HfName::ours);
  if (found == hf_names.end()) {
    throw InputError("the family ", name, " has no Hugging Face name for ", parameter,
                     ", so it cannot be imported or exported. List the names in its hf_names");
  }
  return {.ours = parameter,
          .theirs = concat(in_block ? "model." : "", parameter.substr(0, prefix), found->theirs),
          .rotary = found->rotary};
}

}  // namespace meshtrain::models
