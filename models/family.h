#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/sizes.h"
#include "nn/attention_core.h"
#include "nn/model.h"
#include "parallel/tensor/plan.h"

namespace meshtrain::models {

/// What Hugging Face calls a parameter, or, after "layers.N.", a block's parameter.
struct HfName {
  std::string ours;
  std::string theirs;
  /// Whether RoPE turns its rows. We pair neighbours in a head; Hugging Face pairs its two halves.
  bool rotary = false;
};

struct Flavor {
  std::string name;
  ModelSizes sizes;
};

/// A kind of model, with all that the rest of the program knows of it.
struct Family {
  [[nodiscard]] HfName hf_name(const std::string& parameter) const;

  std::string name;
  std::vector<Flavor> flavors;
  std::unique_ptr<nn::Model> (*build)(const ModelSizes&, nn::AttentionBackend);
  parallel::Plan (*plan)(const ModelSizes&);
  std::string hf_model_type;
  std::string hf_architecture;
  std::vector<HfName> hf_names;
  /// For a config.json without `head_dim`. Zero is the width over the number of heads.
  int64_t hf_default_head_dim = 0;
  /// The flavors that turn `model.document_mask` on.
  std::vector<std::string> flavors_with_documents;
};

std::vector<Family> families();
/// An unknown name is an InputError.
Family find_family(const std::string& name);

}  // namespace meshtrain::models
