#include "checkpoint/hugging_face.h"

#include <array>
#include <set>
#include <sstream>

#include "checkpoint/dequantized.h"
#include "checkpoint/model_state.h"
#include "checkpoint/multimodal.h"
#include "models/hf_config.h"

namespace meshtrain::checkpoint {
namespace {

using parallel::Box;
using parallel::Shape;

/// Returns a tensor's name without what wrappers add to it. torch.compile and FSDP may wrap any
/// module. DDP, PEFT, a trainer's module and the class with the head each put a prefix in front.
std::string unwrapped_name(const std::string& name) {
  constexpr std::array kWrappers{"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"};
  constexpr std::array kPrefixes{"model", "module", "base_model", "language_model",
                                 "_forward_module"};
  std::vector<std::string> kept;
  std::istringstream parts(name);
  for (std::string part; std::getline(parts, part, '.');) {
    const bool is_prefix = kept.empty() && std::ranges::count(kPrefixes, part) > 0;
    if (!is_prefix && std::ranges::count(kWrappers, part) == 0) kept.push_back(part);
  }
  return join(kept, ".");
}

models::HfModel stored_model(const io::Path& folder, const models::Family& family) {
  const io::Path config = folder / "config.json";
  return std::filesystem::exists(config) ? models::read_hf_config(config, {family})
                                         : models::HfModel();
}

/// Cuts a box into parts along its first dimension, if it has three. The reading of a part of a
/// stack of experts holds these experts whole, and so must not take too many.
std::vector<Box> in_small_parts(const Box& box, const Shape& shape) {
  if (shape.size() != 3) return {box};
  constexpr int64_t kElements = int64_t{1} << 22;
  const int64_t step = std::max<int64_t>(1, kElements / (shape[1] * shape[2]));
  std::vector<Box> parts;
  for (int64_t first = 0; first < box.size[0]; first += step) {
    Box& part = parts.emplace_back(box);
    part.offset[0] += first;
    part.size[0] = std::min(step, box.size[0] - first);
  }
  return parts;
}

/// The tensors of a Hugging Face folder, by our names.
class ImportedTensors {
 public:
  ImportedTensors(const io::Path& folder, const models::ModelSpec& model)
      : ImportedTensors(folder, model, stored_model(folder, *model.family)) {
    for (const std::string& name : files.names()) {
      by_unwrapped_name_.emplace(unwrapped_name(name), name);
      if (name.find(".lora_") != std::string::npos) {
        throw InputError(folder.string(), " has ", name,
                         " of a PEFT adapter, which meshtrain does ",
                         "not apply. Merge it into the weights, with merge_and_unload()");
      }
    }
  }

  /// Returns the stored tensors that ours is made of. It refuses one that is missing, or that has
  /// another shape than its vocabulary explains.
  [[nodiscard]] std::vector<std::string> check(const std::string& ours, const Shape& shape) const {
    if (biases_.contains(ours) && names_of(ours).empty()) return {};
    const models::HfName name = find(ours);
    const Shape stored_shape = name.layout(as_imported(ours, shape), model_.sizes).stored_shape();
    std::vector<std::string> names;
    for (int64_t expert = 0; expert < (name.is_stack() ? shape[0] : 1); ++expert)
      files.expect(names.emplace_back(as_stored(name.of_expert(expert))), stored_shape);
    return names;
  }

  void load(const std::string& ours, const parallel::DTensor& weight) const {
    const std::vector<std::string> theirs = check(ours, weight.spec().shape());
    if (theirs.empty()) {
      weight.local().zero_();
      return;
    }
    const models::HfName name = find(ours);
    const Shape shape = as_imported(ours, weight.spec().shape());
    const models::HfLayout layout = name.layout(shape, model_.sizes);
    const auto read = [&](const std::string& stored, const Box& box) {
      return layout.read(
          box, [&](int64_t first, int64_t count) { return files.read_rows(stored, first, count); });
    };
    load_with_new_rows(weight, shape.at(0), [&](const Box& box, const at::Tensor& into) {
      if (!name.is_stack()) {
        for (const Box& part : in_small_parts(box, shape))
          into.narrow(0, part.offset[0] - box.offset[0], part.size[0])
              .copy_(read(theirs.front(), part));
        return;
      }
      const Box of_expert{.offset = {box.offset.begin() + 1, box.offset.end()},
                          .size = {box.size.begin() + 1, box.size.end()}};
      for (int64_t i = 0; i < box.size[0]; ++i)
        into[i].copy_(read(theirs[box.offset[0] + i], of_expert));
    });
  }

  [[nodiscard]] bool is_in_prediction_layer(const std::string& theirs) const {
    constexpr int64_t kMostLayers = 64;
    const std::string name = unwrapped_name(theirs);
    if (name.starts_with("mtp.")) return true;
    for (int64_t i = 0; i < std::min(stored_.prediction_layers, kMostLayers); ++i) {
      if (name.starts_with(concat("layers.", stored_.sizes.n_layers + i, "."))) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_head(const std::string& theirs) const {
    const std::vector<models::HfName> head = names_of(kHead);
    return !head.empty() && as_stored(head.front().theirs) == theirs;
  }

  /// Checks the stored head of a model whose head is tied to its embedding here.
  void check_unused_head(const io::Path& folder, const std::string& head, const Log& log) const {
    if (are_equal(head, as_stored(find(kEmbedding).theirs))) return;
    if (stored_.sizes.tie_embeddings) {
      throw InputError((folder / "config.json").string(), ": \"tie_word_embeddings\" is true, but ",
                       head, " is stored with other values than the embedding. Set it to false, ",
                       "or remove that tensor");
    }
    log.warn("model.tie_embeddings is true, so ", head, " of ", folder.string(), " is not loaded");
  }

  DequantizedReader files;

 private:
  ImportedTensors(const io::Path& folder, const models::ModelSpec& model, models::HfModel stored)
      : files(folder, stored.quantization),
        model_(model),
        biases_(balancing_biases(*model.build())),
        stored_(std::move(stored)) {}

  /// Returns the shape of one of our tensors before its vocabulary grows.
  [[nodiscard]] Shape as_imported(const std::string& ours, const Shape& shape) const {
    return shape_with_vocabulary(ours, shape, stored_.sizes.vocab_size);
  }

  /// Returns the name that a tensor has in the folder, or `theirs` itself if it is not there.
  [[nodiscard]] std::string as_stored(const std::string& theirs) const {
    if (files.has(theirs)) return theirs;
    const auto found = by_unwrapped_name_.find(unwrapped_name(theirs));
    return found == by_unwrapped_name_.end() ? theirs : found->second;
  }

  [[nodiscard]] bool are_equal(const std::string& first, const std::string& second) const {
    constexpr int64_t kChunkRows = 1024;
    if (files.shape(first) != files.shape(second)) return false;
    const int64_t rows = files.shape(first).at(0);
    for (int64_t row = 0; row < rows; row += kChunkRows) {
      const auto chunk_of = [&](const std::string& name) {
        return files.read_rows(name, row, std::min(kChunkRows, rows - row)).to(at::kFloat);
      };
      if (!chunk_of(first).equal(chunk_of(second))) return false;
    }
    return true;
  }

  [[nodiscard]] std::vector<models::HfName> names_of(const std::string& ours) const {
    const std::vector<models::HfName> special = models::hf_names_of(stored_.tensor_names, ours);
    return special.empty() ? models::hf_names_of(model_.family->hf_names, ours) : special;
  }

  /// Returns the first name of our tensor that the folder has, or else the one to report as
  /// missing.
  [[nodiscard]] models::HfName find(const std::string& ours) const {
    std::vector<models::HfName> names = names_of(ours);
    // A tied model is stored under either name, and then serves for both.
    if (stored_.sizes.tie_embeddings && (ours == kHead || ours == kEmbedding))
      std::ranges::copy(names_of(ours == kHead ? kEmbedding : kHead), std::back_inserter(names));
    for (const models::HfName& name : names) {
      if (files.has(as_stored(name.of_expert(0)))) return name;
    }
    return model_.family->hf_name(ours);
  }

  models::ModelSpec model_;
  std::set<std::string> biases_;
  models::HfModel stored_;  ///< It is empty without a config.json.
  std::map<std::string, std::string> by_unwrapped_name_;
};

}  // namespace

std::set<std::string> balancing_biases(nn::Model& model) {
  std::set<std::string> names;
  for (const nn::MixtureOfExperts* layer : nn::expert_layers(model))
    names.insert(layer->bias().name());
  return names;
}

void check_import(const io::Path& folder, const models::ModelSpec& model, const Log& log) {
  const ImportedTensors imported(folder, model);
  const auto built = model.build();
  std::set<std::string> used;
  for (const nn::Variable* variable : built->variables()) {
    for (const std::string& name : imported.check(variable->name(), variable->shape()))
      used.insert(name);
  }
  const std::optional<MultimodalLayout> multimodal = MultimodalLayout::of_folder(folder);
  std::vector<std::string> for_prediction;
  for (const std::string& name : imported.files.names()) {
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (multimodal && multimodal->is_untrained(name)) continue;
    if (imported.is_in_prediction_layer(name)) {
      for_prediction.push_back(name);
    } else if (imported.is_head(name)) {
      imported.check_unused_head(folder, name, log);
    } else if (!imported.files.is_empty(name)) {  // Absent shared experts are stored as empty.
      throw InputError(folder.string(), " has the tensor ", name, ", which this ", model.keys.name,
                       " model has no place for. Check model.name and the sizes");
    }
  }
  if (for_prediction.empty()) return;
  log.warn(folder.string(), " has multi-token prediction layers, which ",
           "are left out: ", counted(std::ssize(for_prediction), "tensor"), ", from ",
           for_prediction.front());
}

void import_weights(const io::Path& folder, const models::ModelSpec& model,
                    const parallel::StateDict& weights) {
  const ImportedTensors imported(folder, model);
  for (const auto& [name, weight] : weights) imported.load(name, weight);
}

}  // namespace meshtrain::checkpoint
