#include "parallel/dtensor/state_dict.h"

#include "diagnostics/error.h"

namespace meshtrain::parallel {
namespace {

template <class Dict>
const Dict::mapped_type& entry(const Dict& dict, const std::string& name) {
  const auto found = dict.find(name);
  if (found == dict.end()) throw Error("the state dict has no ", name);
  return found->second;
}

void check_shape(const std::string& name, const DTensor& target, const Shape& given) {
  if (given != target.spec().shape()) {
    throw Error(name, " is [", join(target.spec().shape()), "], but the state dict has [",
                join(given), "]");
  }
}

}  // namespace

FullStateDict full_state_dict(World& world, const StateDict& state) {
  FullStateDict full;
  for (const auto& [name, tensor] : state) full[name] = tensor.full_tensor(world);
  return full;
}

void load_full_state_dict(const StateDict& into, const FullStateDict& from) {
  for (const auto& [name, target] : into) {
    const at::Tensor& full = entry(from, name);
    check_shape(name, target, full.sizes().vec());
    const DTensorSpec& spec = target.spec();
    target.local().copy_(
        DTensor::distribute(full, spec.mesh(), spec.placements(), target.rank()).local());
  }
}

void load_state_dict(World& world, const StateDict& into, const StateDict& from) {
  for (const auto& [name, target] : into) {
    const DTensor& source = entry(from, name);
    check_shape(name, target, source.spec().shape());
    if (source.spec().mesh() != target.spec().mesh()) {
      throw Error(name, " is on the mesh ", target.spec().mesh(), ", but the state dict has it on ",
                  source.spec().mesh(), ". Go through a full state dict or a checkpoint");
    }
    target.local().copy_(source.redistribute(world, target.spec().placements()).local());
  }
}

}  // namespace meshtrain::parallel
