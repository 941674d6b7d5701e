#include "models/family.h"

#include "diagnostics/error.h"

namespace meshtrain::models {

void derive_heads(ModelSizes& sizes, const ModelSizes& base, const io::Values& given) {
  // A size that followed from others in `base` goes on following them.
  if (!given.contains("n_kv_heads") && (base.n_kv_heads == 0 || base.n_kv_heads == base.n_heads))
    sizes.n_kv_heads = sizes.n_heads;
  if (given.contains("head_dim") ||
      (base.head_dim != 0 && base.head_dim * base.n_heads != base.dim))
    return;
  if (sizes.dim % sizes.n_heads != 0) {
    throw InputError("model.dim is ", sizes.dim, ", which model.n_heads = ", sizes.n_heads,
                     " does not divide. Change one of them, or set model.head_dim");
  }
  sizes.head_dim = sizes.dim / sizes.n_heads;
}

Flavor Family::flavor(const std::string& flavor_name) const {
  std::vector<std::string> names;
  for (Flavor found : flavors) {
    names.push_back(found.name);
    if (lowercase(found.name) != lowercase(flavor_name)) continue;
    // A dense flavor that is given experts routes as its family does.
    if (found.sizes.num_experts == 0) found.sizes.route_norm = default_sizes.route_norm;
    found.sizes.inherit_options(default_sizes);
    return found;
  }
  throw InputError("model.flavor is \"", flavor_name, "\"; for ", name, " it must be one of ",
                   join(names));
}

HfName Family::hf_name(const std::string& tensor) const {
  const std::vector<HfName> found = hf_names_of(hf_names, tensor);
  if (!found.empty()) return found.front();
  throw InputError("the family ", name, " has no Hugging Face name for ", tensor,
                   ", so it cannot be imported or exported. List the names in its hf_names");
}

HfClass Family::hf_class(bool with_experts) const {
  if (hf_classes.empty()) return {};
  return with_experts ? hf_classes.back() : hf_classes.front();
}

}  // namespace meshtrain::models
