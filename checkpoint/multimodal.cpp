#include "checkpoint/multimodal.h"

#include <algorithm>

#include "checkpoint/dequantized.h"
#include "io/json.h"
#include "models/hf_config.h"

namespace meshtrain::checkpoint {
namespace {

constexpr const char* kLayoutFile = "imported_tensors.json";
constexpr std::string_view kTextPrefix = "model.";

/// Returns what comes before `ending` in the name, or nothing if it ends otherwise.
std::optional<std::string> prefix_before(std::string_view ending, const std::string& name) {
  if (!name.ends_with(ending)) return std::nullopt;
  return name.substr(0, name.size() - ending.size());
}

/// An export has no "quantization_config", so the other tensors are decoded too.
DequantizedReader tensors_in(const io::Path& folder) {
  return {folder, models::read_hf_quantization(folder / "config.json")};
}

}  // namespace

// Version 4 of `transformers` saved "language_model.model." and "language_model.lm_head.", and
// later classes save "model.language_model." and "lm_head.".
std::optional<MultimodalLayout> MultimodalLayout::of_folder(const io::Path& folder) {
  const io::Path config = folder / "config.json";
  if (!std::filesystem::exists(config) ||
      !io::parse_json_or_null(models::read_hf_config_text(config)).contains("text_config")) {
    return std::nullopt;
  }
  const DequantizedReader files = tensors_in(folder);
  MultimodalLayout layout;
  std::optional<std::string> head_prefix;
  for (const std::string& name : files.names()) {
    const bool is_inside = name.find("language_model.") != std::string::npos;
    const auto of_head = prefix_before("lm_head.weight", name);
    if (of_head && (is_inside || of_head->empty())) {
      head_prefix = of_head;
    } else if (!is_inside) {
      files.expect(name, files.shape(name));
      if (!files.is_empty(name)) layout.shapes_[name] = files.shape(name);
    } else if (const auto of_body = prefix_before("embed_tokens.weight", name)) {
      layout.body_prefix_ = *of_body;
    }
  }
  if (layout.body_prefix_.empty()) return std::nullopt;
  const bool head_is_inside = layout.body_prefix_.ends_with("language_model.model.");
  layout.head_prefix_ = head_prefix.value_or(
      head_is_inside ? prefix_before(kTextPrefix, layout.body_prefix_).value_or("") : "");
  return layout;
}

std::optional<MultimodalLayout> MultimodalLayout::of(const Files& attached) {
  const auto file = attached.find(kLayoutFile);
  if (file == attached.end()) return std::nullopt;
  try {
    const io::Json stored = io::parse_json(file->second);
    MultimodalLayout layout;
    stored.at("body_prefix").get_to(layout.body_prefix_);
    stored.at("head_prefix").get_to(layout.head_prefix_);
    stored.at("untrained").get_to(layout.shapes_);
    return layout;
  } catch (const std::exception& error) {
    throw InputError("the checkpoint's ", kLayoutFile, " is malformed: ", error.what());
  }
}

void MultimodalLayout::attach_to(Files& attached) const {
  const io::Json stored{
      {"body_prefix", body_prefix_}, {"head_prefix", head_prefix_}, {"untrained", shapes_}};
  attached[kLayoutFile] = stored.dump();
}

std::string MultimodalLayout::name_of(const std::string& name) const {
  return name.starts_with(kTextPrefix) ? body_prefix_ + name.substr(kTextPrefix.size())
                                       : head_prefix_ + name;
}

std::vector<Part> MultimodalLayout::read_share(
    const std::function<at::Tensor(const std::string&)>& read, int rank, int ranks) const {
  std::vector<int64_t> loads(ranks);
  std::vector<Part> parts;
  for (const auto& [name, shape] : shapes_) {
    const parallel::Shape flat{parallel::Box::whole(shape).numel()};
    const auto lightest = std::ranges::min_element(loads);
    *lightest += flat[0];
    if (lightest - loads.begin() != rank) continue;
    parts.push_back({.name = kUntrainedPrefix + name,
                     .shape = flat,
                     .box = parallel::Box::whole(flat),
                     .values = read(name).view(flat)});
  }
  return parts;
}

std::vector<Part> MultimodalLayout::read_share(const io::Path& folder, int rank, int ranks) const {
  const DequantizedReader files = tensors_in(folder);
  return read_share([&](const std::string& name) { return files.read_whole(name); }, rank, ranks);
}

std::vector<Part> MultimodalLayout::read_share(Reader& checkpoint, int rank, int ranks) const {
  const auto read = [&](const std::string& name) {
    checkpoint.expect(kUntrainedPrefix + name, {parallel::Box::whole(shapes_.at(name)).numel()});
    return checkpoint.read_whole(kUntrainedPrefix + name);
  };
  return read_share(read, rank, ranks);
}

std::vector<TensorToWrite> MultimodalLayout::tensors_of(Reader& checkpoint) const {
  std::vector<TensorToWrite> tensors;
  for (const auto& [name, shape] : shapes_) {
    const std::string stored = kUntrainedPrefix + name;
    checkpoint.expect(stored, {parallel::Box::whole(shape).numel()});
    tensors.push_back(
        {.name = name,
         .shape = shape,
         .values = [&checkpoint, stored,
                    shape = shape] { return checkpoint.read_whole(stored).view(shape); },
         .dtype = checkpoint.manifest().tensors.at(stored).dtype});
  }
  return tensors;
}

}  // namespace meshtrain::checkpoint
