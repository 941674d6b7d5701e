#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/hf/names.h"
#include "models/sizes.h"
#include "nn/attention_core.h"
#include "nn/mixture_of_experts.h"
#include "nn/model.h"
#include "parallel/tensor/plan.h"

namespace meshtrain::models {

/// A named set of sizes, such as 8B. Of the family's own keys it lists those that it sets.
struct Flavor {
  std::string name;
  ModelSizes sizes;
};

/// A model class of `transformers`, as in the fields of Family with these names.
struct HfClass {
  std::string model_type;
  std::string architecture;
  std::string defaults;
};

/// A model architecture, with all that the trainer knows of it. `name`, `build` and `plan` are
/// enough to train. A program adds its own through a `trainer::Registry`.
struct Family {
  /// An InputError if the family has no name for that tensor.
  [[nodiscard]] HfName hf_name(const std::string& parameter) const;
  [[nodiscard]] std::optional<HfName> find_hf_name(const std::string& parameter) const;
  /// Returns a copy whose `hf_` fields are those for a model with experts.
  [[nodiscard]] Family with_hf_experts() const;

  std::string name;  ///< as in `model.name`
  std::vector<Flavor> flavors;
  std::unique_ptr<nn::Model> (*build)(const ModelSizes&, nn::AttentionBackend);
  /// How tensor parallelism splits each module.
  parallel::Plan (*plan)(const ModelSizes&);
  // For import and export. A family without them is refused there.
  std::string hf_model_type;
  std::string hf_architecture;
  std::vector<HfName> hf_names;
  /// For a config.json without `head_dim`. Zero is the width over the number of heads.
  int64_t hf_default_head_dim = 0;
  /// The flavors that turn `model.document_mask` on.
  std::vector<std::string> flavors_with_documents;
  /// Keys that it adds to `[model]`, with their defaults. `build` finds them in `ModelSizes::own`.
  io::Settings keys;
  /// If not, the config needs no `model.n_heads`, and no rule on heads applies.
  bool has_attention = true;
  /// Optional. From the inputs and targets of whole samples, [batch, seq] on the host, it returns
  /// the booleans of the targets that do not count, such as padding.
  std::function<at::Tensor(const ModelSizes&, const at::Tensor& inputs, const at::Tensor& targets)>
      mask_targets;
  /// A JSON object of what `transformers` takes for the keys that a config.json leaves out. The
  /// keys for biases, sliding windows, experts and latent attention are read and written only if
  /// they are listed here.
  std::string hf_defaults = "{}";
  /// Where `transformers` has another class for the models of the family that have experts.
  std::optional<HfClass> hf_with_experts;

  /// What the keys that are not given take, without a flavor or stored weights. A family has latent
  /// attention if these do.
  ModelSizes usual_sizes{.route_norm = true};
  /// The defaults of `[moe]`, from its published recipe.
  nn::Balancing balancing{.loss = 1e-3};
};

/// The built-in ones.
std::vector<Family> families();
/// An unknown name is an InputError.
Family find_family(const std::string& name);

}  // namespace meshtrain::models
