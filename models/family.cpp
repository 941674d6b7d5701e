#include "models/family.h"

#include <algorithm>

#include "diagnostics/error.h"
#include "models/llama3/family.h"
#include "models/qwen3/family.h"

namespace meshtrain::models {

std::vector<Family> families() { return {llama3::family(), qwen3::family()}; }

Family find_family(const std::string& name) {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    if (family.name == lowercase(name)) return family;
    names.push_back(family.name);
  }
  throw InputError("model.name is \"", name, "\"; it must be one of ", join(names));
}

HfName Family::hf_name(const std::string& parameter) const {
  const bool in_block = parameter.starts_with("layers.");
  const size_t prefix = in_block ? parameter.find('.', parameter.find('.') + 1) + 1 : 0;
  const auto found = std::ranges::find(hf_names, parameter.substr(prefix), &HfName::ours);
  if (found == hf_names.end()) throw Error(name, " has no Hugging Face name for ", parameter);
  return {.ours = parameter,
          .theirs = concat(in_block ? "model." : "", parameter.substr(0, prefix), found->theirs),
          .rotary = found->rotary};
}

}  // namespace meshtrain::models
