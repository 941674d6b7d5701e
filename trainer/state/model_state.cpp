#include "trainer/state/model_state.h"

#include <set>

#include "trainer/step/engine.h"

namespace meshtrain::trainer {

void check_tensors(const checkpoint::Reader& reader, const nn::Model& model) {
  std::set<std::string> expected;
  for (const nn::Variable* variable : model.variables()) {
    reader.expect(*expected.insert(kModelPrefix + variable->name()).first, variable->shape());
  }
  for (const auto& [name, tensor] : reader.manifest().tensors) {
    if (!name.starts_with(kModelPrefix) || expected.contains(name)) continue;
    throw InputError(reader.folder().string(), " has the tensor ", name,
                     ", which the model has no place for. Check the keys of [model]");
  }
}

}  // namespace meshtrain::trainer
