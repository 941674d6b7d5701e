#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "models/hf_tensors.h"
#include "models/sizes.h"
#include "nn/attention_core.h"
#include "nn/mixture_of_experts.h"
#include "nn/model.h"
#include "parallel/tensor/plan.h"

namespace meshtrain::models {

class HfFields;
struct HfModel;

/// A named set of sizes, such as 8B. Of the family's keys it lists those that it sets.
struct Flavor {
  std::string name;
  ModelSizes sizes;
  bool document_mask = false;  ///< Whether it turns `model.document_mask` on.
};

/// A model class of `transformers`.
struct HfClass {
  std::string model_type;
  std::string architecture;
  /// A JSON object of what the class takes for the keys that a config.json leaves out. A key that
  /// not all classes have, such as those of biases, windows and experts, is read and written only
  /// if it is listed here. The export of a model that needs any other is refused.
  std::string defaults = "{}";
  /// Optional. It reads what is special in the class's config.json, after the common keys.
  std::function<void(const HfFields& config, HfModel& model)> read;
  /// Optional. It writes what is special in the class's config.json, after the common keys.
  std::function<void(const ModelSizes& sizes, nlohmann::json& config)> write;
  /// The `model_type`s of the multimodal classes that have this one as their `text_config`.
  std::vector<std::string> multimodal_types;
  /// The values of our keys that the class has no key for, where they are not a Llama's. The
  /// options of the decoder need no entry, since they come from `Family::default_sizes`.
  io::Values implied;
};

/// Derives the number of key-value heads and the width of a head, unless the config gives them.
/// `sizes` is `base` with the values that are `given`.
void derive_heads(ModelSizes& sizes, const ModelSizes& base, const io::Values& given);

/// A model architecture, with all that the trainer knows of it. `name`, `build` and `plan` are
/// enough to train. A program adds to the built-in ones through `app::run_command_line`.
struct Family {
  /// Returns the flavor of that name, in any letter case. Throws an InputError if there is none.
  [[nodiscard]] Flavor flavor(const std::string& flavor_name) const;
  /// Returns the entry of `hf_names` that an export uses. Throws an InputError if there is none.
  [[nodiscard]] HfName hf_name(const std::string& tensor) const;
  /// Returns the class that a model is exported as, or an empty one if the family has none.
  [[nodiscard]] HfClass hf_class(bool with_experts) const;

  std::string name;  ///< The value of `model.name` that chooses it.
  std::vector<Flavor> flavors;
  std::function<std::unique_ptr<nn::Model>(const ModelSizes&, nn::AttentionBackend)> build;
  /// Says how tensor parallelism splits each module.
  std::function<parallel::Plan(const ModelSizes&)> plan;
  /// The family's class in `transformers`, and a second if models with experts have another.
  std::vector<HfClass> hf_classes;
  /// Import and export need a name for each tensor. If a tensor has several, an export writes the
  /// first, and an import takes the first that the folder has.
  std::vector<HfName> hf_names;
  /// The keys that it adds to `[model]`, with their defaults. `build` finds them in `sizes.own`.
  io::Keys keys;
  /// Without attention, the config needs no `model.n_heads`, and no rule on heads applies.
  bool has_attention = true;
  /// Optional. From the inputs and targets of whole samples, [batch, seq] on the host, it returns
  /// the booleans of the targets that do not count, such as padding.
  std::function<at::Tensor(const ModelSizes&, const at::Tensor& inputs, const at::Tensor& targets)>
      mask_targets;
  /// The values of the keys that are not given, where there is no flavor and no stored model.
  /// Its options also hold for the flavors, and for a config.json that has no key for them.
  ModelSizes default_sizes{.route_norm = true};
  /// Fills in the sizes that follow from others, and refuses those that do not fit together.
  std::function<void(ModelSizes& sizes, const ModelSizes& base, const io::Values& given)>
      derive_sizes = derive_heads;
  /// The defaults of `[moe]`, from the family's published recipe.
  nn::Balancing balancing{.loss = 1e-3};
};

}  // namespace meshtrain::models
