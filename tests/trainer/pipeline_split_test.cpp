#include "job/format.h"
#include "job/parse.h"
#include "job/pipeline_plan.h"
#include "tests/support/parity.h"
#include "tests/support/ranks.h"

namespace meshtrain::test {
namespace {

constexpr const char* kModules = " --parallelism.module_fqns_per_model_part=";
constexpr const char* kFirstLess = " --parallelism.pipeline_parallel_first_stage_less_layers=";
constexpr const char* kLastLess = " --parallelism.pipeline_parallel_last_stage_less_layers=";
constexpr const char* kLayersEach = " --parallelism.pipeline_parallel_layers_per_stage=";
constexpr const char* kScheduled = " --parallelism.pipeline_parallel_schedule=";

/// Returns each pipeline rank's layers, with a bar between the ranks.
std::string layers_on(const std::string& layout, const std::string& flags) {
  const job::MeshSpec mesh = small_step(layout, flags).mesh;
  std::vector<std::string> ranks(mesh.layout.pp);
  for (int rank = 0; rank < mesh.layout.pp; ++rank)
    ranks[rank] = job::describe_stages(mesh.pipeline, rank);
  return join(ranks, " | ");
}

TEST(PipelineSplit, IsByFlopsUnlessAKeyIsGiven) {
  const std::string large_head = "--model.n_layers=6 --model.vocab_size=50000";
  EXPECT_EQ(layers_on("pp=2", large_head), "embedding, layers 0-5 | head");
  EXPECT_EQ(layers_on("pp=2", concat(large_head, kFirstLess, 1)),
            "embedding, layers 0-2 | layers 3-5, head");
  EXPECT_EQ(layers_on("pp=2", concat(large_head, kLayersEach, 4)),
            "embedding, layers 0-2 | layers 3-5, head");
  EXPECT_EQ(layers_on("pp=1", concat(kModules, "[['gone'],[]]", kLastLess, 99)),
            "embedding, layers 0-2, head");
}

// The expected splits are those of torchtitan 0.2.2's generate_llm_fqn_per_model_part.
TEST(PipelineSplit, CountsTheEmbeddingAndTheHeadAsTorchtitanDoes) {
  EXPECT_EQ(layers_on("pp=4", concat("--model.n_layers=32", kLastLess, 3)),
            "embedding, layers 0-7 | layers 8-16 | layers 17-25 | layers 26-31, head");
  EXPECT_EQ(layers_on("pp=3", concat("--model.n_layers=8", kFirstLess, 0, kLastLess, 0)),
            "embedding, layers 0-2 | layers 3-5 | layers 6-7, head");
  EXPECT_EQ(layers_on("pp=2", concat("--model.n_layers=8", kFirstLess, 2, kLastLess, 2, kLayersEach,
                                     2, kScheduled, "Interleaved1F1B")),
            "embedding; layers 2-3; layers 6-7 | layers 0-1; layers 4-5; head");
  EXPECT_EQ(layers_on("pp=2", concat(kFirstLess, 1, kScheduled, "ZBVZeroBubble")),
            "embedding, layer 0; head | layer 1; layer 2");
  EXPECT_TRUE(refuses([] { small_step("pp=3", concat(kLastLess, 3)); },
                      {"last_stage_less_layers is 3", "only 2 layers to each of 3 stages"}));
  EXPECT_TRUE(refuses([] { small_step("pp=4", concat(kFirstLess, 0, kLastLess, 0)); },
                      {"first_stage_less_layers is 0", "Raise it"}));
  EXPECT_TRUE(refuses([] { small_step("pp=2", concat(kFirstLess, 3, kLayersEach, 3)); },
                      {"makes 3 stages", "embedding (as 3)", "needs 2"}));
}

TEST(PipelineSplit, ThatIsSpelledOutMustListTheModelAndSuitTheSchedule) {
  const std::string rest = "'layers.1','layers.2','norm','output'";
  EXPECT_EQ(layers_on("pp=2", concat(kModules, "[['layers.0','tok_embeddings'],[", rest, "]]")),
            "embedding, layer 0 | layers 1-2, head");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"['tok_embeddings'],[" + rest + "]", "skips layers.0"},
      {"['tok_embeddings','layers.0','layers.1'],[" + rest + "]", "repeats layers.1"},
      {"['layers.0'],['tok_embeddings'," + rest + "]", "has layers.0 before tok_embeddings"},
      {"['tok_embeddings','layers.0','layers.3'],[" + rest + "]", "names \"layers.3\""},
      {"[],['tok_embeddings','layers.0'," + rest + "]", "leaves stage 0 empty"},
      {"['tok_embeddings','layers.0'," + rest + "],[]", "leaves stage 1 empty"},
      {"['tok_embeddings','layers.0','layers.1','layers.2','norm'],['output']",
       "parts norm from output"},
      {"['tok_embeddings'],['layers.0'],[" + rest + "]", "has 3 stages. 1F1B on 2 ranks needs 2"},
      {"'tok_embeddings'", "a list of lists of names"},
      {"[0],[1]", "a list of lists of names"}};
  for (const auto& [stages, cause] : cases) {
    const std::string flag = kModules + ("[" + stages + "]");
    EXPECT_TRUE(refuses([&] { small_step("pp=2", flag); },
                        {"parallelism.module_fqns_per_model_part", cause}));
  }
}

TEST(PipelineSplit, SurvivesTheSavedConfigAndTheFlags) {
  const job::Config plain = small_config("pp=2");
  const job::Config split =
      small_config("pp=2", concat(kModules, "[['tok_embeddings'],['norm']]", kFirstLess, 0));
  EXPECT_EQ(job::parse_saved_config(job::to_toml(split), "saved").mesh.split, split.mesh.split);
  EXPECT_EQ(job::parse_saved_config(job::to_toml(plain), "saved").mesh.split, job::SplitKeys());
  EXPECT_EQ(" " + job::flags_between(plain, split),
            concat(kFirstLess, 0, kModules, R"('[["tok_embeddings"], ["norm"]]')"));
  EXPECT_EQ(" " + job::flags_between(split, plain), concat(kFirstLess, "None", kModules, "None"));
}

TEST(Parity, OfSplitsThatTheUserChose) {
  const std::string lopsided =
      concat(kModules, "[['tok_embeddings'],['layers.0','layers.1','layers.2','norm','output']]");
  const std::string four = concat(
      kModules, "[['tok_embeddings'],['layers.0','layers.1'],['layers.2'],['norm','output']]");
  const std::string tied = " --model.tie_embeddings";
  on_ranks(4, [&](parallel::World& world) {
    for (const auto& [layout, flags] : std::vector<std::pair<std::string, std::string>>{
             {"pp=2,fsdp=2", lopsided + tied},
             {"pp=2,tp=2", concat(lopsided, kScheduled, "GPipe")},
             {"pp=2,cp=2", concat(four, tied, kScheduled, "Interleaved1F1B")},
             {"pp=2,fsdp=2", concat(four, tied, kScheduled, "ZBVZeroBubble")},
             {"pp=4", concat(tied, " --model.n_layers=6", kFirstLess, 0, kLastLess, 2)}}) {
      SCOPED_TRACE(layout + flags);
      expect_parity(small_step(layout, flags), world);
    }
  });
}

}  // namespace
}  // namespace meshtrain::test
