#include "trainer/state/hugging_face.h"

#include <ATen/ops/arange.h>

#include <set>

#include "checkpoint/safetensors.h"
#include "models/hf/config.h"
#include "trainer/setup/model_sizes.h"
#include "trainer/state/model_state.h"

namespace meshtrain::trainer {
namespace {

using parallel::Box;
using parallel::Shape;

/// The tensors of a Hugging Face folder, by our names.
class ImportedTensors {
 public:
  ImportedTensors(const io::Path& folder, const Config::Model& model)
      : files(folder), family(family_of(model)), sizes_(sizes_of(model)) {
    const io::Path config = folder / "config.json";
    if (std::filesystem::exists(config))
      stored_ = models::read_hf_config(config, known_families(model));
  }

  /// Returns the stored tensors that ours is made of. It refuses one that is missing, or that has
  /// another shape than its vocabulary explains.
  [[nodiscard]] std::vector<std::string> check(const std::string& ours, Shape shape) const {
    if (is_left_out_of_hf(family, ours)) return {};
    const models::HfName name = find(ours);
    if (!name.is_stack()) {
      if (name.theirs.ends_with(kGateAndUp)) shape.at(1) *= 2;
      files.expect(name.theirs, shape_with_vocabulary(ours, shape, stored_.sizes.vocab_size));
      return {name.theirs};
    }
    std::vector<std::string> names;
    for (int64_t expert = 0; expert < shape[0]; ++expert)
      files.expect(names.emplace_back(name.of_expert(expert)), {shape.begin() + 1, shape.end()});
    return names;
  }

  void load(const std::string& ours, const parallel::DTensor& weight) const {
    if (check(ours, weight.spec().shape()).empty()) {
      weight.local().zero_();
      return;
    }
    const models::HfName name = find(ours);
    if (name.is_stack()) {
      load_experts(name, weight);
      return;
    }
    at::Tensor whole = files.map(name.theirs);
    if (name.theirs.ends_with(kGateAndUp)) whole = whole.chunk(2, 1)[ours.ends_with("w1") ? 0 : 1];
    const at::Tensor rows = stored_rows(name, whole.size(0));
    load_with_new_rows(weight, whole.size(0), [&](const Box& box, const at::Tensor& into) {
      at::Tensor source = whole;
      for (int64_t dim = 1; dim < source.dim(); ++dim)
        source = source.narrow(dim, box.offset[dim], box.size[dim]);
      into.copy_(rows.defined() ? source.index_select(0, rows.narrow(0, box.offset[0], box.size[0]))
                                : source.narrow(0, box.offset[0], box.size[0]));
    });
  }

  [[nodiscard]] bool is_in_prediction_layer(const std::string& theirs) const {
    constexpr int64_t kMostLayers = 64;
    for (int64_t i = 0; i < std::min(stored_.prediction_layers, kMostLayers); ++i) {
      if (theirs.starts_with(concat("model.layers.", stored_.sizes.n_layers + i, "."))) return true;
    }
    return false;
  }

  checkpoint::SafetensorsReader files;
  models::Family family;

 private:
  static constexpr const char* kGateAndUp = "mlp.experts.gate_up_proj";

  [[nodiscard]] models::HfName find(const std::string& ours) const {
    models::HfName name = family.hf_name(ours);
    if (files.has(name.theirs)) return name;
    // A tied model is stored under either name, and then serves for both.
    if (stored_.sizes.tie_embeddings && (ours == kHead || ours == kEmbedding))
      return family.hf_name(ours == kHead ? kEmbedding : kHead);
    // A state dict of `transformers` 5 has the experts stacked, with the same names in all
    // families.
    for (const auto& [ending, stacked] : {std::pair{"moe.experts.w1", kGateAndUp},
                                          {"moe.experts.w3", kGateAndUp},
                                          {"moe.experts.w2", "mlp.experts.down_proj"},
                                          {"moe.router.gate.weight", "mlp.gate.weight"}}) {
      if (!ours.ends_with(ending)) continue;
      const std::string theirs = concat("model.", ours.substr(0, ours.rfind(ending)), stacked);
      if (files.has(theirs)) name.theirs = theirs;
    }
    return name;
  }

  void load_experts(const models::HfName& name, const parallel::DTensor& stack) const {
    const Box box = stack.box();
    for (int64_t i = 0; i < box.size[0]; ++i) {
      at::Tensor source = files.map(name.of_expert(box.offset[0] + i));
      for (int64_t dim = 0; dim < source.dim(); ++dim)
        source = source.narrow(dim, box.offset[dim + 1], box.size[dim + 1]);
      stack.local()[i].copy_(source);
    }
  }

  /// For each of our rows, the stored one. Undefined if they are in our order.
  [[nodiscard]] at::Tensor stored_rows(const models::HfName& name, int64_t count) const {
    if (name.rotary) return models::hf_rotary_rows(count, sizes_.head_dim);
    const bool is_query = name.ours.ends_with(".wq.weight") || name.ours.ends_with(".wq_b.weight");
    const bool is_key = name.ours.find(".wkv_a.") != std::string::npos;
    if (!stored_.pairs_rotary_halves || (!is_query && !is_key)) return {};
    // In latent attention, the rotary rows are the last of each query's head and of the latent.
    const int64_t width = sizes_.qk_rope_head_dim;
    at::Tensor rows = at::arange(count, at::kLong);
    const at::Tensor rotary = rows.view({is_query ? sizes_.n_heads : 1, -1}).slice(1, -width);
    rotary.copy_(rotary.index_select(1, models::hf_rotary_rows(width, width)));
    return rows;
  }

  models::ModelSizes sizes_;
  models::HfModel stored_;  ///< empty without a config.json
};

}  // namespace

bool is_left_out_of_hf(const models::Family& family, const std::string& tensor) {
  return tensor.ends_with(".expert_bias") && !family.find_hf_name(tensor);
}

void check_import(const io::Path& folder, const Config::Model& model, const Log& log) {
  const ImportedTensors imported(folder, model);
  const auto built = build_model(model);
  std::set<std::string> used;
  for (const nn::Variable* variable : built->variables()) {
    for (const std::string& name : imported.check(variable->name(), variable->shape()))
      used.insert(name);
  }
  std::vector<std::string> for_prediction;
  for (const std::string& name : imported.files.names()) {
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (imported.is_in_prediction_layer(name)) {
      for_prediction.push_back(name);
    } else if (std::ranges::any_of(imported.family.hf_names, [&](const models::HfName& known) {
                 return known.ours == kHead && known.theirs == name;
               })) {
      log.warn("model.tie_embeddings is true, so ", name, " of ", folder.string(),
               " is not loaded");
    } else if (!imported.files.is_empty(name)) {  // as are the shared experts of a model with none
      throw InputError(folder.string(), " has the tensor ", name, ", which this ", model.name,
                       " model has no place for. Check model.name and the sizes");
    }
  }
  if (for_prediction.empty()) return;
  log.warn(folder.string(), " has multi-token prediction layers (num_nextn_predict_layers), which ",
           "are left out: ", counted(std::ssize(for_prediction), "tensor"), ", from ",
           for_prediction.front());
}

void import_weights(const io::Path& folder, const Config::Model& model,
                    const parallel::StateDict& weights) {
  const ImportedTensors imported(folder, model);
  for (const auto& [name, weight] : weights) imported.load(name, weight);
}

}  // namespace meshtrain::trainer
