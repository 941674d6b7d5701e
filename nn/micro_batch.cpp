#include "nn/micro_batch.h"

namespace meshtrain::nn {

at::Tensor offsets_in_documents(const at::Tensor& documents) {
  const at::Tensor ids = documents.contiguous();
  at::Tensor offsets = ids.new_empty(ids.sizes());
  const auto* id = ids.const_data_ptr<int64_t>();
  auto* offset = offsets.data_ptr<int64_t>();
  for (int64_t i = 0; i < ids.numel(); ++i)
    offset[i] = i % ids.size(1) > 0 && id[i] == id[i - 1] ? offset[i - 1] + 1 : 0;
  return offsets;
}

}  // namespace meshtrain::nn
