#include "models/hf_tensors.h"

#include <ATen/ops/arange.h>

#include <numeric>

#include "diagnostics/error.h"

namespace meshtrain::models {

void HfLayout::move(int64_t dim, const at::Tensor& targets, int64_t size) {
  if (targets.numel() != shape_.at(dim) || (targets_.defined() && dim != moved_dim_))
    throw Error("a rule in hf_names does not fit a tensor of the shape ", join(shape_, "x"));
  targets_ = targets_.defined() ? targets.index_select(0, targets_) : targets;
  moved_dim_ = dim;
  shape_[dim] = size;
}

parallel::Shape HfLayout::stored_shape() const {
  parallel::Shape stored = shape_;
  if (is_transposed_) std::swap(stored.at(stored.size() - 2), stored.back());
  return stored;
}

at::Tensor HfLayout::read(const parallel::Box& box, const ReadRows& read_rows) const {
  parallel::Box span = box;
  at::Tensor wanted;
  if (targets_.defined()) {
    wanted = targets_.narrow(0, box.offset[moved_dim_], box.size[moved_dim_]);
    span.offset[moved_dim_] = wanted.min().item<int64_t>();
    span.size[moved_dim_] = wanted.max().item<int64_t>() - span.offset[moved_dim_] + 1;
  }
  const int64_t stored_first = is_transposed_ && shape_.size() == 2 ? 1 : 0;
  at::Tensor values = read_rows(span.offset.at(stored_first), span.size.at(stored_first));
  if (is_transposed_) values = values.mT();
  for (int64_t dim = 0; dim < values.dim(); ++dim) {
    if (dim != stored_first) values = values.narrow(dim, span.offset[dim], span.size[dim]);
  }
  return wanted.defined() ? values.index_select(moved_dim_, wanted.sub(span.offset[moved_dim_]))
                          : values;
}

at::Tensor HfLayout::write(const at::Tensor& ours, at::Tensor stored) const {
  if (!targets_.defined()) return is_transposed_ ? ours.mT().contiguous() : ours;
  if (!stored.defined()) stored = ours.new_zeros(stored_shape());
  (is_transposed_ ? stored.mT() : stored).index_copy_(moved_dim_, targets_, ours);
  return stored;
}

namespace hf {

HfRule permuted(std::function<at::Tensor(const ModelSizes&, int64_t rows)> order) {
  return [order = std::move(order)](HfLayout& layout, const ModelSizes& sizes) {
    layout.move(0, order(sizes, layout.size(0)), layout.size(0));
  };
}

HfRule rotary() {
  return permuted([](const ModelSizes& sizes, int64_t count) {
    at::Tensor rows = at::arange(count, at::kLong);
    const int64_t width = sizes.rotated_dim();
    const at::Tensor rotated = rows.view({-1, sizes.head_dim}).slice(1, 0, width);
    rotated.copy_(rotated.index_select(1, hf_rotary_rows(width, width)));
    return rows;
  });
}

HfRule concatenated(int64_t index, int64_t dim,
                    std::function<std::vector<int64_t>(const ModelSizes&)> widths) {
  return [index, dim, widths = std::move(widths)](HfLayout& layout, const ModelSizes& sizes) {
    const std::vector<int64_t> parts = widths ? widths(sizes) : std::vector(2, layout.size(dim));
    const int64_t width = parts.at(index);
    const int64_t first = std::reduce(parts.begin(), parts.begin() + index);
    layout.move(dim, at::arange(first, first + width, at::kLong),
                std::reduce(parts.begin(), parts.end()));
  };
}

HfRule concatenated_by_head(int64_t index,
                            std::function<std::vector<int64_t>(const ModelSizes&)> widths) {
  return [index, widths = std::move(widths)](HfLayout& layout, const ModelSizes& sizes) {
    const std::vector<int64_t> parts = widths(sizes);
    const int64_t heads = layout.size(0) / parts.at(index);
    const at::Tensor rows =
        at::arange(heads * std::reduce(parts.begin(), parts.end()), at::kLong).view({heads, -1});
    layout.move(0, rows.split_with_sizes(parts, 1)[index].flatten(), rows.numel());
  };
}

HfRule interleaved(int64_t index, int64_t dim) {
  return [index, dim](HfLayout& layout, const ModelSizes& /*sizes*/) {
    const int64_t size = 2 * layout.size(dim);
    layout.move(dim, at::arange(index, size, 2, at::kLong), size);
  };
}

HfRule transposed() {
  return [](HfLayout& layout, const ModelSizes& /*sizes*/) { layout.transpose(); };
}

}  // namespace hf

std::string HfName::of_expert(int64_t expert) const {
  return replaced(theirs, "*", std::to_string(expert));
}

HfLayout HfName::layout(parallel::Shape shape, const ModelSizes& sizes) const {
  if (is_stack()) shape.erase(shape.begin());
  HfLayout result(std::move(shape));
  for (const HfRule& rule : rules) rule(result, sizes);
  return result;
}

std::vector<HfName> hf_names_of(const std::vector<HfName>& names, const std::string& tensor) {
  const bool in_block = tensor.starts_with("layers.");
  const size_t prefix = in_block ? tensor.find('.', tensor.find('.') + 1) + 1 : 0;
  std::vector<HfName> found;
  for (const HfName& name : names) {
    if (name.ours != std::string_view(tensor).substr(prefix)) continue;
    found.push_back(
        {.ours = tensor,
         .theirs = concat(in_block ? "model." : "", tensor.substr(0, prefix), name.theirs),
         .rules = name.rules});
  }
  return found;
}

std::vector<HfName> hf_expert_names() {
  return {{"moe.router.gate.weight", "mlp.gate.weight"},
          {"moe.experts.w1", "mlp.experts.*.gate_proj.weight"},
          {"moe.experts.w3", "mlp.experts.*.up_proj.weight"},
          {"moe.experts.w2", "mlp.experts.*.down_proj.weight"},
          {"moe.experts.w1", "mlp.experts.gate_up_proj", {hf::concatenated(0, /*dim=*/1)}},
          {"moe.experts.w3", "mlp.experts.gate_up_proj", {hf::concatenated(1, /*dim=*/1)}},
          {"moe.experts.w2", "mlp.experts.down_proj"}};
}

at::Tensor hf_rotary_rows(int64_t rows, int64_t head_dim) {
  return at::arange(rows, at::kLong).view({-1, 2, head_dim / 2}).transpose(1, 2).flatten();
}

}  // namespace meshtrain::models
