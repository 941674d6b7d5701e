#include "parallel/fsdp/detail/replicated_buffers.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::parallel {

ReplicatedBuffers::ReplicatedBuffers(std::vector<nn::Buffer*> buffers, World& world,
                                     const DeviceMesh& stage, c10::Device device)
    : buffers_(std::move(buffers)) {
  const at::TensorOptions options(device);
  int64_t updated_elements = 0;
  for (nn::Buffer* buffer : buffers_) {
    buffer->lend_value(at::zeros(buffer->shape(), options.dtype(at::kFloat)));
    const DTensorSpec spec(stage, Placements(stage.ndim(), Replicate{}), buffer->shape());
    state_.emplace(buffer->name(), DTensor::from_local(buffer->value(), spec, world.rank()));
    if (buffer->update()) updated_elements += buffer->numel();
  }
  if (updated_elements == 0) return;
  stage_ = group_of(world, stage, "buffers");
  statistics_ = at::zeros({updated_elements}, options.dtype(at::kDouble));
  int64_t offset = 0;
  for (nn::Buffer* buffer : buffers_) {
    if (!buffer->update()) continue;
    buffer->lend_statistics(statistics_.narrow(0, offset, buffer->numel()).view(buffer->shape()));
    offset += buffer->numel();
  }
}

void ReplicatedBuffers::initialize(int64_t seed) const {
  for (const nn::Buffer* buffer : buffers_) {
    buffer->fill_initial(buffer->value(), Box::whole(buffer->shape()).offset, seed);
  }
}

void ReplicatedBuffers::clear_statistics() {
  if (statistics_.defined()) statistics_.zero_();
  is_summed_ = false;
}

void ReplicatedBuffers::sum_statistics() {
  if (statistics_.defined() && !std::exchange(is_summed_, true)) stage_.all_reduce(statistics_)();
}

void ReplicatedBuffers::update(int64_t tokens) {
  sum_statistics();
  for (const nn::Buffer* buffer : buffers_) {
    if (buffer->update()) buffer->update()(buffer->value(), buffer->statistics(), tokens);
  }
}

std::vector<int64_t> ReplicatedBuffers::versions() const {
  std::vector<int64_t> all(buffers_.size());
  std::ranges::transform(buffers_, all.begin(),
                         [](const nn::Buffer* buffer) { return buffer->value()._version(); });
  return all;
}

void ReplicatedBuffers::expect_versions(const std::vector<int64_t>& before) const {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i]->value()._version() == before[i]) continue;
    throw Error("forward changed the buffer ", buffers_[i]->name(),
                " in place, which would give each rank another value. Add statistics with ",
                "Tape::accumulate, and change it in its update rule");
  }
}

}  // namespace meshtrain::parallel
