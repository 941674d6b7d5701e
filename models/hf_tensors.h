#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "models/sizes.h"
#include "parallel/dtensor/spec.h"

// How a family's tensors are stored in a Hugging Face folder. Each rule serves both directions.
namespace meshtrain::models {

/// Where the elements of one of our tensors lie in a stored tensor, which may hold others too.
class HfLayout {
 public:
  /// Returns `count` slices of the first dimension of the stored tensor.
  using ReadRows = std::function<at::Tensor(int64_t first, int64_t count)>;

  /// Begins as the layout of a tensor that is stored as it is.
  explicit HfLayout(parallel::Shape shape) : shape_(std::move(shape)) {}

  /// Moves entry i of a dimension to `targets[i]`, in a dimension of `size` entries. All moves of
  /// one layout must be along the same dimension of our tensor.
  void move(int64_t dim, const at::Tensor& targets, int64_t size);
  /// Swaps the last two dimensions of the stored tensor, after all moves.
  void transpose() { is_transposed_ = !is_transposed_; }

  /// Returns the size of one of our dimensions, after the moves so far.
  [[nodiscard]] int64_t size(int64_t dim) const { return shape_.at(dim); }
  [[nodiscard]] parallel::Shape stored_shape() const;
  /// Returns a region of our tensor, and reads only the stored rows that the region spans.
  [[nodiscard]] at::Tensor read(const parallel::Box& box, const ReadRows& read_rows) const;
  /// Returns `stored` with our tensor written into it. It is undefined for the first of its parts.
  [[nodiscard]] at::Tensor write(const at::Tensor& ours, at::Tensor stored) const;

 private:
  parallel::Shape shape_;
  int64_t moved_dim_ = 0;
  at::Tensor targets_;  ///< It is undefined until the first move.
  bool is_transposed_ = false;
};

/// One step on the way from our tensor to the stored one.
using HfRule = std::function<void(HfLayout&, const ModelSizes&)>;

namespace hf {

/// The rows are permuted. `order` gets their number, and returns the stored place of each of ours.
HfRule permuted(std::function<at::Tensor(const ModelSizes&, int64_t rows)> order);
/// The rows are rotated by RoPE. We pair neighbours in the rotated part of a head, and Hugging Face
/// pairs its halves.
HfRule rotary();
/// The tensor is part `index` of a concatenation along `dim`. `widths` returns those of all parts,
/// which are equal and two in number without it.
HfRule concatenated(int64_t index, int64_t dim,
                    std::function<std::vector<int64_t>(const ModelSizes&)> widths = {});
/// The rows are part `index` of a concatenation within each head. `widths` returns those of all
/// parts of one head.
HfRule concatenated_by_head(int64_t index,
                            std::function<std::vector<int64_t>(const ModelSizes&)> widths);
/// The tensor is part `index` of two whose entries alternate along `dim`.
HfRule interleaved(int64_t index, int64_t dim);
/// The last two dimensions are swapped.
HfRule transposed();

}  // namespace hf

/// What Hugging Face calls a tensor, and how it stores it. A block's tensor is listed without its
/// "layers.N.". Several of our tensors may share a stored one, if their rules keep them apart.
struct HfName {
  /// Returns whether ours is a stack of experts, each of which is stored as a tensor of its own.
  [[nodiscard]] bool is_stack() const { return theirs.find('*') != std::string::npos; }
  [[nodiscard]] std::string of_expert(int64_t expert) const;
  /// Applies the rules to our tensor of that shape, or to one expert if it is a stack.
  [[nodiscard]] HfLayout layout(parallel::Shape shape, const ModelSizes& sizes) const;

  std::string ours;
  std::string theirs;  ///< A * stands for the number of an expert.
  std::vector<HfRule> rules;
};

/// Returns the entries for one tensor, with the number of its layer filled in.
std::vector<HfName> hf_names_of(const std::vector<HfName>& names, const std::string& tensor);
/// Returns the names that the router and the experts have in most families, and after those the
/// names in a state dict of `transformers` 5, which stacks the experts of every family.
std::vector<HfName> hf_expert_names();
/// Returns the stored place of each of our rows of a weight that RoPE rotates.
at::Tensor hf_rotary_rows(int64_t rows, int64_t head_dim);

}  // namespace meshtrain::models
