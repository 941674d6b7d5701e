#include "planner/search.h"

#include <gtest/gtest.h>

#include <iterator>

#include "device/gpu_models.h"
#include "diagnostics/error.h"
#include "job/format.h"
#include "job/parse.h"
#include "job/resolve.h"
#include "nn/nn.h"
#include "parallel/tensor/styles.h"
#include "planner/calibration.h"
#include "planner/printer.h"
#include "tests/support/checks.h"
#include "tests/support/parity.h"

namespace meshtrain::test {
namespace {

using job::Layout;
using job::MeshKeys;
using planner::Estimate;
using planner::Machine;

std::vector<Layout> every_layout(int ranks, int64_t experts) {
  std::vector<Layout> layouts{{}};
  for (int Layout::* const axis : {&Layout::pp, &Layout::ddp, &Layout::fsdp, &Layout::cp,
                                   &Layout::tp, &Layout::ep, &Layout::etp}) {
    for (Layout layout : std::exchange(layouts, {})) {
      for (layout.*axis = 1; layout.*axis <= ranks; ++(layout.*axis)) {
        if (ranks % layout.world_size() == 0 && experts % layout.ep == 0 &&
            (experts > 1 || layout.etp == 1))
          layouts.push_back(layout);
      }
    }
  }
  std::erase_if(layouts, [&](const Layout& layout) { return layout.world_size() != ranks; });
  return layouts;
}

std::vector<MeshKeys> every_batch_and_schedule(MeshKeys keys, int64_t global_batch) {
  using enum parallel::ScheduleKind;
  std::vector<MeshKeys> all;
  const Layout layout = Layout::of(keys);
  const int64_t each = global_batch / layout.data_parallel();
  for (int64_t local = 1; local <= each; ++local) {
    keys.local_batch_size = local;
    if (each % local != 0) continue;
    if (layout.pp == 1) all.push_back(keys);
    for (int64_t micro = 1; micro <= local && layout.pp > 1; ++micro) {
      keys.pipeline_parallel_microbatch_size = micro;
      for (const auto schedule : {kGPipe, k1F1B, kInterleaved1F1B, kZeroBubbleV}) {
        keys.pipeline_parallel_schedule = schedule;
        if (local % micro == 0) all.push_back(keys);
      }
    }
  }
  return all;
}

/// Returns the memory and the speed of every way to run the step.
std::vector<std::pair<double, double>> exhaust(const job::StepSpec& step, int ranks,
                                               const Machine& machine) {
  using enum job::Recompute;
  std::vector<std::pair<double, double>> found;
  MeshKeys keys = step.mesh.keys;
  for (const Layout& layout :
       every_layout(ranks, std::max<int64_t>(1, step.model.sizes.num_experts))) {
    layout.write_to(keys);
    for (MeshKeys one : every_batch_and_schedule(keys, step.mesh.batch.global)) {
      for (const auto& [mode, option] :
           {std::pair(kNone, "2"), {kSelective, "2"}, {kSelective, "op"}, {kFull, "2"}}) {
        one.recompute = mode;
        one.selective_ac_option = option;
        job::StepSpec split;
        try {
          split = step.on_mesh(one, step.mesh.batch, ranks);
        } catch (const InputError&) {
          continue;
        }
        const Estimate estimate = Estimate::of(split, machine);
        found.emplace_back(estimate.memory_bytes, estimate.tokens_per_second);
      }
    }
  }
  return found;
}

/// Returns a step on one rank. `flags` are overrides, separated by spaces.
job::StepSpec step_to_search(const std::string& flags) {
  constexpr const char* kConfig = R"(
activation_checkpoint = {mode = "none"}
parallelism = {data_parallel_shard_degree = 1}
training = {local_batch_size = 1}
[model]
dim = 2048
n_layers = 6
n_heads = 16
n_kv_heads = 2
ffn_hidden_dim = 8192
vocab_size = 32000)";
  std::istringstream words(flags);
  std::vector<std::string> arguments(std::istream_iterator<std::string>{words}, {});
  return job::resolve_step(
      job::parse_config(kConfig, "the config", job::extract_overrides(arguments)), 1);
}

struct SearchCase {
  const char* name;
  int ranks;
  int ranks_per_machine;
  const char* flags;
};

class SearchOf : public testing::TestWithParam<SearchCase> {};

TEST_P(SearchOf, IsWithinTwoPercentOfAnExhaustiveOne) {
  const auto [name, ranks, ranks_per_machine, flags] = GetParam();
  const job::StepSpec step = step_to_search(flags);
  Machine machine = Machine::named("h100", step.compute, ranks, ranks_per_machine);
  machine.runtime_bytes = machine.bytes_per_group = 0x1p26;
  auto all = exhaust(step, ranks, machine);
  ASSERT_GT(all.size(), 50);
  std::ranges::sort(all);
  // From a device that only the leanest fit, to one that all do.
  for (const double share : {0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0}) {
    const double room = all[std::llround(share * static_cast<double>(all.size() - 1))].first;
    double best = 0;
    for (const auto& [bytes, speed] : all) best = std::max(best, bytes <= room ? speed : 0);
    machine.memory_bytes = (room + 1) / 0.95;
    const std::vector<Estimate> ranking =
        planner::search_layouts(step, step.mesh.keys, step.mesh.batch, ranks, machine);
    ASSERT_FALSE(ranking.empty()) << share;
    EXPECT_GE(1.02 * ranking[0].tokens_per_second, best) << share;
    EXPECT_LE(ranking[0].memory_bytes, room + 2) << share;
  }
}

INSTANTIATE_TEST_SUITE_P(
    Cases, SearchOf,
    testing::Values(
        SearchCase{"OneMachine", 4, 8, "--training.seq_len=8192 --training.global_batch_size=4"},
        SearchCase{"ShortSamplesOverANetwork", 4, 1,
                   "--training.seq_len=512 --training.global_batch_size=8 --model.tie_embeddings"},
        SearchCase{"SixRanksWithMuon", 6, 2,
                   "--training.seq_len=3072 --training.global_batch_size=6 --optimizer.name=Muon"},
        SearchCase{"Experts", 4, 2,
                   "--training.seq_len=4096 --training.global_batch_size=4 --model.name=mixtral "
                   "--model.n_layers=2 "
                   "--model.num_experts=4 --model.top_k=2 --model.moe_inter_dim=4096"}),
    [](const auto& test) { return test.param.name; });

/// Its rates are fixed, where those of `Machine::named` are measured.
Machine two_cores(double memory_gib = 64) {
  Machine machine = Machine::named("cpu", {.peak_flops = 50e9}, 2, 2);
  machine.dtype = c10::kFloat;
  machine.memory_bytes = memory_gib * 0x1p30;
  machine.runtime_bytes = 0;
  machine.memory_rate = 10e9;
  machine.link_rate = machine.network_rate = 2e9;
  return machine;
}

constexpr const char* kModest =
    "--model.dim=256 --model.ffn_hidden_dim=768 --model.vocab_size=2048 --training.seq_len=256 "
    "--training.global_batch_size=16 --activation_checkpoint.mode=full ";

Estimate tuned(const std::string& layout, const std::string& flags,
               const std::set<std::string>& pinned = {}, const Machine& machine = two_cores()) {
  const job::StepSpec step = step_to_search(kModest + flags);
  MeshKeys keys = step.mesh.keys;
  Layout::parse(layout).write_to(keys);
  return planner::tune_layout(step, keys, step.mesh.batch, machine, planner::Pins::of(pinned));
}

TEST(TuneLayout, FillsAPipelineAndRecomputesOnlyWhatDoesNotFit) {
  const Estimate roomy = tuned("pp=2", "");
  const job::MeshSpec& mesh = roomy.spec.mesh;
  EXPECT_EQ(mesh.batch.global, 16);
  EXPECT_GE(mesh.pipeline.schedule.micro_batches, 8);
  EXPECT_LT(roomy.counts.bubble, 0.1);
  EXPECT_EQ(mesh.keys.recompute, job::Recompute::kNone);

  const Estimate lean = tuned("fsdp=2", "", {}, two_cores(1e-3));
  EXPECT_FALSE(lean.fits);
  const Estimate tight = tuned("fsdp=2", "--training.seq_len=4096", {"training.local_batch_size"});
  const Estimate tighter =
      tuned("fsdp=2", "--training.seq_len=4096", {}, two_cores(tight.memory_bytes / 0x1p30));
  EXPECT_TRUE(tighter.fits);
  EXPECT_NE(tighter.spec.mesh.keys.recompute, job::Recompute::kNone);
}

TEST(TuneLayout, TakesLargerMicroBatchesOnlyWhereThatPays) {
  const std::string many = "--training.global_batch_size=256 ";
  EXPECT_GE(tuned("tp=2", many + "--training.seq_len=8").spec.mesh.micro_batch, 32);
  EXPECT_GE(tuned("pp=2", many + "--training.seq_len=8").spec.mesh.micro_batch, 4);
  EXPECT_LE(tuned("tp=2", many + "--training.seq_len=4096").spec.mesh.micro_batch, 4);
}

TEST(TuneLayout, LeavesPinnedKeysAsTheyAre) {
  const std::string flags =
      "--training.local_batch_size=4 --parallelism.pipeline_parallel_microbatch_size=4 "
      "--parallelism.pipeline_parallel_schedule=GPipe";
  const auto keys = [&](const char* pinned) {
    return tuned("pp=2", flags, {pinned}).spec.mesh.keys;
  };
  const MeshKeys free = keys("optimizer.lr");
  EXPECT_NE(free.local_batch_size, 4);
  EXPECT_NE(free.pipeline_parallel_microbatch_size, 4);
  EXPECT_NE(free.pipeline_parallel_schedule, parallel::ScheduleKind::kGPipe);
  EXPECT_EQ(keys("training.local_batch_size").local_batch_size, 4);
  EXPECT_EQ(keys("parallelism.pipeline_parallel_microbatch_size").micro_batch(), 4);
  EXPECT_EQ(keys("parallelism.pipeline_parallel_schedule").pipeline_parallel_schedule,
            parallel::ScheduleKind::kGPipe);
  EXPECT_EQ(keys("activation_checkpoint.mode").recompute, job::Recompute::kFull);

  const job::StepSpec step = step_to_search(kModest + flags);
  const std::vector<Estimate> ranking =
      planner::search_layouts(step, step.mesh.keys, step.mesh.batch, 2, two_cores(),
                              {.local_batch = true, .recomputation = true});
  EXPECT_EQ(ranking.size(), 5);
  for (const Estimate& one : ranking) {
    EXPECT_EQ(one.spec.mesh.keys.local_batch_size, 4);
    EXPECT_EQ(one.spec.mesh.keys.recompute, job::Recompute::kFull);
  }
}

TEST(TuneLayout, KeepsASplitThatSuitsAndNamesWhatDoesNot) {
  const std::string key = "parallelism.module_fqns_per_model_part";
  const std::string split =
      "--" + key +
      "=[['tok_embeddings','layers.0'],['layers.1','norm','output']] --model.n_layers=2";
  EXPECT_EQ(tuned("pp=2", split).spec.mesh.keys.split.modules.size(), 2);
  EXPECT_TRUE(tuned("pp=4", split).spec.mesh.keys.split.modules.empty());
  EXPECT_TRUE(refuses([&] { tuned("pp=4", split, {key}); }, {"has 2 stages", "needs 4"}));
  EXPECT_TRUE(refuses([&] { tuned("pp=2", split + " --model.n_layers=3"); }, {"skips layers.2"}));
  EXPECT_TRUE(refuses([] { tuned("fsdp=3", ""); }, {"is 16", "3 data-parallel ranks"}));
  EXPECT_TRUE(refuses([] { tuned("tp=3", ""); }, {"n_heads = 16"}));
}

TEST(SearchLayouts, GivesTheSameRankingEachTime) {
  const job::StepSpec step = step_to_search(kModest);
  const auto ranking = [&] {
    std::vector<std::string> flags;
    for (const Estimate& one :
         planner::search_layouts(step, step.mesh.keys, step.mesh.batch, 4, two_cores()))
      flags.push_back(job::flags_for({}, one.spec.mesh));
    return flags;
  };
  const std::vector<std::string> first = ranking();
  EXPECT_GT(first.size(), 5);
  EXPECT_EQ(ranking(), first);
}

int& forwards_counted() {
  static int count = 0;
  return count;
}

struct UndeclaredMixer final : nn::TokenMixer {
  explicit UndeclaredMixer(nn::Module& unit) : TokenMixer(unit, "mixer") {}
};

/// It stands for a user's code, which declares neither meta tensors nor `tp` and `cp`.
struct CountingUnit final : nn::Unit {
  CountingUnit(nn::Module& model, const char* name, int64_t dim)
      : Unit(model, name), linear(*this, "linear", dim, dim, {.std = 0.1}) {}
  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    ++forwards_counted();
    return stream.defined() ? linear.forward(tape, stream) : stream;
  }

  nn::Linear linear;
  UndeclaredMixer mixer{*this};
};

std::unique_ptr<nn::Model> counting_model(const models::ModelSizes& sizes, nn::AttentionBackend) {
  auto model = std::make_unique<nn::Model>(sizes.dim);
  for (const char* name : {"first", "second", "third", "last"})
    model->add_unit<CountingUnit>(name, sizes.dim);
  return model;
}

TEST(SearchLayouts, ForARaceRunsNoUnitThatDoesNotDeclareMetaTensors) {
  job::Registry registry;
  registry.families.push_back(
      {.name = "counting", .build = counting_model, .plan = [](const models::ModelSizes&) {
         return parallel::Plan{{"*.linear", parallel::sequence_parallel()}};
       }});
  const job::StepSpec step =
      small_step("pp=2", "--model.name=counting --training.global_batch_size=16", registry);
  const auto search = [&](planner::UnitCode code) {
    return planner::search_layouts(step, step.mesh.keys, step.mesh.batch, 2, two_cores(), {}, code);
  };
  forwards_counted() = 0;
  const std::vector<Estimate> ranking = search(planner::UnitCode::kRunIfDeclared);
  EXPECT_GE(ranking.size(), 3);
  for (const Estimate& one : ranking) EXPECT_EQ(one.spec.mesh.layout.cp, 1);
  EXPECT_TRUE(planner::tune_layout(step, step.mesh.keys, step.mesh.batch, two_cores()).fits);
  EXPECT_TRUE(contains(planner::stage_lines(step, 2).at(1), {"at least"}));
  EXPECT_EQ(forwards_counted(), 0);
  search(planner::UnitCode::kAlwaysRun);
  EXPECT_GT(forwards_counted(), 0);
}

TEST(Calibration, GivesTimedLayoutsTheirSpeedAndOthersTheMean) {
  const Machine assumed = two_cores();
  const Estimate sharded = tuned("fsdp=2", "");
  const Estimate alone = tuned("fsdp=1", "");
  const Estimate piped = tuned("pp=2", "");
  const TempFolder folder;
  const std::string measured =
      planner::Calibration::of_runs(assumed, {{&sharded, sharded.job_tokens_per_second() / 2},
                                              {&alone, alone.job_tokens_per_second() / 8}})
          .to_json();
  const auto read = [&](const std::string& text) {
    return planner::Calibration::read(folder.write("report.json", "{\"measured\":" + text + "}"));
  };
  const auto slowdown = [&](const Estimate& estimate, int64_t parameters) {
    // A later command finds other rates on the same CPU.
    Machine machine = Machine::named("cpu", {.peak_flops = 80e9}, 1, 1);
    machine.dtype = assumed.dtype;
    read(measured).apply_to(machine, parameters);
    return estimate.step_seconds_on(machine) / estimate.step_seconds;
  };
  const int64_t parameters = alone.counts.parameters;
  EXPECT_NEAR(slowdown(sharded, parameters), 2, 1e-9);
  EXPECT_NEAR(slowdown(alone, parameters), 8, 1e-9);
  EXPECT_NEAR(slowdown(piped, parameters), 4, 1e-9);
  EXPECT_NEAR(slowdown(sharded, parameters + 1), 4, 1e-9);
  EXPECT_TRUE(
      refuses([&] { read(replaced(measured, "\"job_wps\":", "\"job_wps\":-")); }, {"report.json"}));
  EXPECT_TRUE(refuses([&] { read(replaced(measured, "fsdp=2", "sp=2")); }, {"report.json"}));
}

TEST(Calibration, OfRunsNamesEachGpuSoThatItIsFoundAgain) {
  for (const device::GpuModel& model : device::gpu_models()) {
    const Machine machine = Machine::named(std::string(model.key), {}, 8, 8);
    const std::string device = planner::Calibration::of_runs(machine, {}).device;
    EXPECT_EQ(Machine::named(device, {}, 8, 8).name, machine.name);
  }
}

}  // namespace
}  // namespace meshtrain::test
