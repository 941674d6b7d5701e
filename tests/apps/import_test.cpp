// A Hugging Face folder is read as it is meant, or refused by name. An export is whole or absent.

#include <csignal>
#include <set>

#include "checkpoint/hugging_face.h"
#include "checkpoint/safetensors.h"
#include "diagnostics/text.h"
#include "io/json.h"
#include "job/saved_config.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

namespace fs = std::filesystem;
using io::Json;

class Imports : public SmallRun {
 protected:
  using Tensors = std::map<std::string, at::Tensor>;
  using Files = std::map<std::string, std::string>;

  /// Trains one step, and exports that to `source`.
  void make_source(const std::string& flags = "") const {
    succeed(train("first", "--training.steps=1 " + flags));
    export_here("first", "source");
  }
  void export_here(const std::string& from, const std::string& to,
                   const checkpoint::ExportSettings& settings = {}) const {
    checkpoint::Reader reader(step(from, 1));
    checkpoint::export_model(job::export_source(reader, job::Registry::built_in()), folder / to,
                             settings);
  }
  [[nodiscard]] Arguments export_to(const std::string& from, const std::string& to,
                                    const std::string& flags = "") const {
    return Arguments{"export", folder / from, folder / to} + words(flags);
  }
  /// One step that changes no weight.
  [[nodiscard]] Arguments import(const std::string& name, const std::string& flags = "") const {
    return train(name,
                 "--training.steps=1 --optimizer.lr=0 --checkpoint.initial_load_in_hf " + flags) +
           Arguments{"--checkpoint.initial_load_path", folder / "source"};
  }
  void expect_refused(const Arguments& parts) const {
    EXPECT_TRUE(ends_with_error(run(import("refused")), 2, parts));
  }
  /// What an import of `source` and an export make of it.
  [[nodiscard]] Tensors round_trip(const std::string& name) const {
    succeed(import(name));
    export_here(name, name + "-hf");
    return tensors_in(name + "-hf");
  }

  [[nodiscard]] Tensors tensors_in(const std::string& name) const {
    const checkpoint::SafetensorsReader reader(folder / name);
    Tensors tensors;
    for (const std::string& tensor : reader.names())
      tensors[tensor] = reader.read_rows(tensor, 0, reader.shape(tensor).at(0));
    return tensors;
  }
  void store(const Tensors& tensors, const std::string& file = "model.safetensors") const {
    std::vector<checkpoint::TensorToWrite> list;
    for (const auto& [name, values] : tensors)
      list.push_back({name, values.sizes().vec(), [tensor = values] { return tensor; }});
    io::Outputs outputs({.force = true});
    checkpoint::write_safetensors(folder / "scratch", list, at::kFloat, INT64_MAX, outputs);
    outputs.publish();
    fs::rename(folder / "scratch/model.safetensors", folder / "source" / file);
  }
  static void expect_same(const Tensors& actual, const Tensors& expected) {
    ASSERT_EQ(actual.size(), expected.size());
    for (const auto& [name, values] : expected)
      EXPECT_TRUE(identical(actual.at(name), values)) << name;
  }

  [[nodiscard]] Json config_in(const std::string& name) const {
    return io::parse_json(io::read_file(folder / name / "config.json"));
  }
  void edit_config(const std::string& patch) const {
    Json config = config_in("source");
    config.merge_patch(io::parse_json(patch));
    put("source/config.json", config.dump());
  }
  void put(const std::string& name, const std::string& contents) const {
    io::replace_file(folder / name, contents);
  }

  /// Those that a loader finds.
  [[nodiscard]] Files visible_files(const std::string& name) const {
    Files files;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / name)) {
      const std::string file = entry.path().filename();
      if (entry.is_regular_file() && !file.starts_with('.')) files[file] = io::read_file(entry);
    }
    return files;
  }
  void expect_exactly(const std::string& name, const Files& expected) const {
    EXPECT_TRUE(visible_files(name) == expected);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / name)) {
      const std::string file = entry.path().filename();
      EXPECT_TRUE(expected.contains(file) || file == ".meshtrain-files.json") << file;
      EXPECT_FALSE(entry.is_symlink()) << file;
    }
  }

  /// Kills an export of one model over another before each change, and calls `check` with what the
  /// folder then shows, and with the two models. The next export must mend the folder.
  void kill_at_each_step(const std::function<void(const Files& seen, const Files& old,
                                                  const Files& fresh)>& check) const {
    // The weights have the same shapes, so that a mix would load.
    succeed(train("old", "--training.steps=1"));
    succeed(train("new", "--training.steps=1 --debug.seed=1 --model.rope_theta=99"));
    const checkpoint::ExportSettings in_shards{.shard_bytes = 110'000};
    export_here("new", "out", in_shards);
    put("out/notes.txt", "the user's");
    const Files fresh = visible_files("out");
    ASSERT_TRUE(fresh.contains("model-00002-of-00002.safetensors"));
    export_here("old", "out");
    const Files old = visible_files("out");
    for (int change = 1;; ++change) {
      SCOPED_TRACE(change);
      const Result result =
          run_until_change(export_to("new", "out", "--max-shard-size=110000"), change);
      if (result.status == 0) break;
      ASSERT_EQ(result.status, -SIGKILL) << result.err;
      check(visible_files("out"), old, fresh);
      export_here("old", "out");
      expect_exactly("out", old);
    }
    expect_exactly("out", fresh);
  }
};

TEST_F(Imports, AKilledExportLeavesTheOldModelOrTheNewAndTheNextClearsUp) {
  std::set<bool> outcomes;
  kill_at_each_step([&](const Files& seen, const Files& old, const Files& fresh) {
    EXPECT_TRUE(seen == old || seen == fresh);
    outcomes.insert(seen == old);
  });
  EXPECT_EQ(outcomes.size(), 2);
}

TEST_F(Imports, WithoutHardLinksAKilledExportStillLeavesNoMix) {
  const FailingFiles without_links(
      {.call = "link", .part = "/out/", .error_number = EPERM, .count = FileFault::kAlways});
  int incomplete = 0;
  kill_at_each_step([&](const Files& seen, const Files& old, const Files& fresh) {
    if (seen == old || seen == fresh) return;
    ++incomplete;
    EXPECT_FALSE(seen.contains("config.json"));
    EXPECT_TRUE(std::ranges::includes(old, seen) || std::ranges::includes(fresh, seen));
  });
  EXPECT_GT(incomplete, 0);
}

TEST_F(Imports, AnInterruptedExportLeavesTheFolderAsItWas) {
  make_source();
  const Files before = visible_files("source");
  // Each pause before a retry gives the signal time to arrive.
  const FailingFiles slow({.call = "write", .part = "/source/", .count = 5});
  Program program(export_to("first", "source", "--dtype=bfloat16 --max-shard-size=20KB"));
  Program::wait_for_file(folder / "source/.meshtrain-swap/new");
  program.signal(SIGINT);
  const Result result = program.finish();
  EXPECT_EQ(result.status, 128 + SIGINT) << result.err;
  expect_exactly("source", before);

  put("source/model-00001-of-00002.safetensors.4711.partial", "of an interrupted export");
  export_here("first", "source");
  expect_exactly("source", before);
}

TEST_F(Imports, OneFailedCallOnTheWeightsChangesNothing) {
  make_source();
  for (const char* call : {"write", "sync"}) {
    const Result result =
        run_with_fault(export_to("first", call), {.call = call, .part = "/new/", .skipped = 3});
    EXPECT_EQ(result.status, 0) << result.err;
    expect_exactly(call, visible_files("source"));
  }
  // The first reads are of the header, and the later ones of tensors.
  for (const int skipped : {0, 12}) {
    const std::string name = concat("run-", skipped);
    const Result result = run_with_fault(
        import(name), {.call = "read", .part = "model.safetensors", .skipped = skipped});
    EXPECT_EQ(result.status, 0) << result.err;
    export_here(name, "again");
    expect_same(tensors_in("again"), tensors_in("source"));
  }
}

TEST_F(Imports, AUrlIsNoPlaceToExportToOrFrom) {
  succeed(train("run", "--training.steps=1"));
  const std::string url = "s3://bucket/model";
  for (const Arguments& rest : {Arguments{folder / "run", url}, Arguments{url, folder / "out"},
                                Arguments{folder / "run", folder / "out", "--average", url}}) {
    EXPECT_TRUE(ends_with_error(run(Arguments{"export"} + rest), 2, {"URL", "s3://"}));
  }
  EXPECT_FALSE(fs::exists(project_root() / "s3:"));
}

TEST_F(Imports, WeightsAreFoundBehindTheUsualPrefixes) {
  make_source("--model.name=mixtral --model.num_experts=3 --model.tie_embeddings");
  const Tensors plain = tensors_in("source");
  edit_config(R"({"architectures": ["MixtralModel"]})");
  for (const std::string prefix : {"", "module._orig_mod.model.", "base_model.model.model."}) {
    Tensors renamed;
    for (const auto& [name, values] : plain) {
      std::string own = prefix + name.substr(std::string_view("model.").size());
      if (const size_t at = own.find("self_attn"); !prefix.empty() && at != std::string::npos)
        own.insert(at, "_checkpoint_wrapped_module.");
      renamed[own] = values;
    }
    store(renamed);
    expect_same(round_trip("with " + prefix), plain);
  }
  EXPECT_EQ(config_in("with -hf").at("architectures"), Json::array({"MixtralForCausalLM"}));
  Tensors twice = plain;
  twice["module.model.norm.weight"] = plain.at("model.norm.weight");
  store(twice);
  expect_refused({"module.model.norm.weight"});
}

TEST_F(Imports, TheWeightMapDecidesBetweenTwoShards) {
  make_source();
  const Tensors right = tensors_in("source");
  fs::remove(folder / "source/model.safetensors");
  Tensors first = right;
  const Tensors second{{"lm_head.weight", first.extract("lm_head.weight").mapped()},
                       {"model.norm.weight", right.at("model.norm.weight").add(1)}};
  store(first, "a.safetensors");
  store(second, "b.safetensors");
  expect_refused({"model.norm.weight", "a.safetensors", "b.safetensors"});

  Json index{{"weight_map", {{"lm_head.weight", "b.safetensors"}}}};
  for (const auto& [name, values] : first) index["weight_map"][name] = "a.safetensors";
  put("source/model.safetensors.index.json", index.dump());
  expect_same(round_trip("run"), right);
  index["weight_map"]["model.embed_tokens.weight"] = "b.safetensors";
  put("source/model.safetensors.index.json", index.dump());
  expect_refused({"b.safetensors has no tensor model.embed_tokens.weight"});
}

TEST_F(Imports, AnAdapterAndPickledWeightsAreRefusedWithTheWayToConvertThem) {
  make_source();
  put("source/adapter_config.json", "{}");
  expect_refused({"adapter_config.json", "merge_and_unload"});
  EXPECT_TRUE(ends_with_error(run({"generate", folder / "source"}), 2, {"adapter_config.json"}));
  EXPECT_TRUE(refuses([&] { export_here("first", "source"); }, {"adapter_config.json", "--force"}));
  export_here("first", "source", {.force = true});
  EXPECT_EQ(visible_files("source").at("adapter_config.earlier-1.json"), "{}");
  EXPECT_FALSE(fs::exists(folder / "source/adapter_config.json"));

  fs::rename(folder / "source/model.safetensors", folder / "source/pytorch_model.bin");
  put("source/optimizer.pt", "");
  expect_refused({"pytorch_model.bin", "save_pretrained"});
}

TEST_F(Imports, AKeyForFp8CountsOnlyWhileTheWeightsHaveScales) {
  make_source();
  Tensors tensors = tensors_in("source");
  edit_config(R"({"quantization_config": {"quant_method": "fp8"}})");
  expect_same(round_trip("run"), tensors);
  EXPECT_FALSE(config_in("run-hf").contains("quantization_config"));
  tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] = tensors.at("model.norm.weight");
  store(tensors);
  expect_refused({"quantization_config", "weight_scale_inv", "bfloat16"});
}

TEST_F(Imports, AStackOfLargeExpertsIsReadInParts) {
  // Two of these experts make a part, so the last part is smaller.
  make_source(
      "--model.name=gpt_oss --model.n_layers=1 --model.dim=768 --model.ffn_hidden_dim=2048 "
      "--model.num_experts=3");
  succeed(import("run", "--model.n_layers=1 --model.dim=768 --model.ffn_hidden_dim=2048"));
  export_here("run", "run-hf");
  expect_same(tensors_in("run-hf"), tensors_in("source"));
}

TEST_F(Imports, ATiedHeadThatIsStoredTooMustBeTheEmbedding) {
  make_source("--model.tie_embeddings");
  const Tensors tied = tensors_in("source");
  Tensors both = tied;
  both["lm_head.weight"] = tied.at("model.embed_tokens.weight").clone();
  store(both);
  expect_same(round_trip("run"), tied);
  both["lm_head.weight"][262][36].add_(1);
  store(both);
  expect_refused({"tie_word_embeddings", "lm_head.weight"});
}

TEST_F(Imports, AnExportCarriesTheSourcesCodeAndAllOfItsTokenizer) {
  make_source();
  edit_config(R"({"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}})");
  const Files own{{"modeling_own.py", "from .words import FILE"},
                  {"words.py", "FILE = 'pieces.dat'"},
                  {"__init__.py", ""},
                  {"pieces.dat", "named by the code"},
                  {"qwen.tiktoken", "IQ== 0"}};
  for (const auto& [name, contents] : own) put("source/" + name, contents);
  put("source/train.jsonl", "the user's data");
  succeed(import("run"));
  const Json classes = config_in("source").at("auto_map");
  fs::rename(folder / "source", folder / "moved");
  succeed(train("next", "--training.steps=1 --checkpoint.initial_load_path") +
          Arguments{folder / "run"});
  export_here("next", "out");
  EXPECT_TRUE(std::ranges::includes(visible_files("out"), own));
  EXPECT_FALSE(fs::exists(folder / "out/train.jsonl"));
  EXPECT_EQ(config_in("out").at("auto_map"), classes);
  export_here("first", "out");
  for (const auto& [name, contents] : own) EXPECT_FALSE(fs::exists(folder / "out" / name)) << name;

  // A checkpoint without the code takes it from the folder, or else names none.
  fs::rename(folder / "moved", folder / "source");
  for (const auto& [name, contents] : own) fs::remove(folder / "source" / name);
  succeed(import("without"));
  export_here("without", "out");
  EXPECT_FALSE(config_in("out").contains("auto_map"));
  for (const auto& [name, contents] : own) put("source/" + name, contents);
  export_here("without", "out");
  EXPECT_TRUE(std::ranges::includes(visible_files("out"), own));
}

TEST_F(Imports, ATokenizerThatOnlyItsOwnCodeReadsTravelsWithARunOnIds) {
  make_source();
  fs::remove(folder / "source/tokenizer.json");
  const Files own{
      {"tokenizer.model", "IQ== 0\n"},
      {"tokenizer_config.json", R"({"auto_map": {"AutoTokenizer": ["own.Own", null]}})"},
      {"own.py", "class Own: pass"}};
  for (const auto& [name, contents] : own) put("source/" + name, contents);
  put("ids.bin", bytes_of(std::vector<uint16_t>(400, 7)));
  succeed(import("run", "--training.token_dtype=uint16") +
          Arguments{"--training.dataset_path", folder / "ids.bin"});
  export_here("run", "out");
  EXPECT_TRUE(std::ranges::includes(visible_files("out"), own));
}

}  // namespace
}  // namespace meshtrain::test
