#include "job/split_keys.h"

#include "diagnostics/error.h"

namespace meshtrain::job {
namespace {

constexpr const char* kModulesKey = "parallelism.module_fqns_per_model_part";
constexpr const char* kModulesRule =
    R"(a list of lists of names, as in [["tok_embeddings", "layers.0"], ["norm", "output"]])";

io::Value value_of_stages(const StageModules& stages) {
  io::List lists;
  for (const std::vector<std::string>& names : stages)
    lists.emplace_back(io::List(names.begin(), names.end()));
  return lists;
}

StageModules stages_of_value(const io::Value& value, const std::string& place) {
  const auto refusal = [&](const io::Value& item) {
    return InputError(place, ": ", kModulesKey, " has ", item.to_toml(), "; it must be ",
                      kModulesRule);
  };
  StageModules stages;
  for (const io::Value& stage : std::get<io::List>(value)) {
    const auto* items = stage.get_if<io::List>();
    if (items == nullptr) throw refusal(stage);
    std::vector<std::string>& names = stages.emplace_back();
    for (const io::Value& item : *items) {
      const auto* name = item.get_if<std::string>();
      if (name == nullptr) throw refusal(stage);
      names.push_back(*name);
    }
  }
  return stages;
}

}  // namespace

void SplitKeys::declare(io::Keys& keys) {
  constexpr int64_t kMostLayers = 100'000;
  keys.bind("parallelism.pipeline_parallel_layers_per_stage", layers_per_stage, io::count(),
            "Sets the number of stages. With this key or one of the next two, the stages have "
            "equal numbers of layers in place of equal FLOPs");
  keys.bind("parallelism.pipeline_parallel_first_stage_less_layers", first_stage_less_layers,
            io::between(0, kMostLayers),
            "The layers that the embedding counts as; 1 if it is unset");
  keys.bind("parallelism.pipeline_parallel_last_stage_less_layers", last_stage_less_layers,
            io::between(0, kMostLayers), "The layers that the head counts as; 1 if it is unset");
  keys.add(
      {.name = kModulesKey,
       .value = io::List(),
       .help = "The modules of each pipeline stage. It overrules the three keys before it",
       .rule = kModulesRule,
       .read = [this] { return value_of_stages(modules); },
       .write = [this](const io::Value& value,
                       const std::string& place) { modules = stages_of_value(value, place); }});
}

}  // namespace meshtrain::job
