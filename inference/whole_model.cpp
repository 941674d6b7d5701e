#include "inference/whole_model.h"

#include "trainer/step/engine.h"
#include "trainer/state/starting_point.h"

namespace meshtrain::trainer {

WholeModel::WholeModel(checkpoint::Reader& reader)
    : model_(build_model(saved_config(reader).model)) {
  for (nn::Parameter* parameter : model_->parameters()) {
    const std::string name = kModelPrefix + parameter->name();
    reader.expect(name, parameter->shape());
    parameter->lend_value(reader.read_whole(name).to(at::kFloat));
  }
}

at::Tensor WholeModel::forward(const nn::MicroBatch& batch) const {
  nn::Tape tape(batch, nn::Gradients::kOff);
  at::Tensor stream;
  for (int unit = 0; unit < model_->unit_count(); ++unit) {
    stream = tape.forward(model_->unit(unit), stream, nn::Keep::kEverything);
  }
  return batch.targets.defined() ? tape.loss() : stream;
}

}  // namespace meshtrain::trainer
