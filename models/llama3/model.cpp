#include "models/llama3/model.h"

namespace meshtrain::models::llama3 {

std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend) {
  return build_with(std::make_unique<Attention, nn::Module&, const BlockSettings&>, sizes, backend);
}

}  // namespace meshtrain::models::llama3
