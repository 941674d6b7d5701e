#include "nn/loss_term.h"

#include "diagnostics/error.h"

namespace meshtrain::nn {

LossTerm::LossTerm(Module& parent, std::string_view name, double weight)
    : Module(parent, name), field_(name), weight_(weight) {
  if (!field_.ends_with("_loss") || field_.starts_with("val_loss")) {
    throw Error(
        "the loss term ", this->name(),
        R"( is a field of the metrics, so its name must end in "_loss" and not be val_loss)");
  }
}

void LossTerm::add(Tape& tape, const at::Tensor& sum) const {
  if (sum.dim() != 0) {
    throw Error(name(), " takes a scalar, the sum over the tokens, but was given ", sum.sizes());
  }
  tape.add_loss_term(field_, sum, weight_);
}

std::set<std::string> loss_term_fields(Module& model) {
  std::set<std::string> fields;
  for (const Module* module : model.modules()) {
    if (const auto* term = dynamic_cast<const LossTerm*>(module)) fields.insert(term->field());
  }
  return fields;
}

}  // namespace meshtrain::nn
