#include "tests/support/parity.h"
#include "trainer/planning/estimate.h"

namespace meshtrain::test {
namespace {

using trainer::Config;
using trainer::Estimate;
using trainer::Layout;
using trainer::Machine;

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

std::vector<Config> every_batch_and_schedule(Config config) {
  std::vector<Config> all;
  const Layout layout = Layout::of(config);
  const int64_t each = config.training.global_batch_size / layout.data_parallel();
  for (int64_t local = 1; local <= each; ++local) {
    config.training.local_batch_size = local;
    if (each % local != 0) continue;
    if (layout.pp == 1) all.push_back(config);
    for (int64_t micro = 1; micro <= local && layout.pp > 1; ++micro) {
      config.parallelism.pipeline_parallel_microbatch_size = micro;
      for (const char* schedule : {"GPipe", "1F1B", "Interleaved1F1B", "ZBVZeroBubble"}) {
        config.parallelism.pipeline_parallel_schedule = schedule;
        if (local % micro == 0) all.push_back(config);
      }
    }
  }
  return all;
}

/// The memory and the speed of every way to run it.
std::vector<std::pair<double, double>> exhaust(Config config, int ranks, const Machine& machine) {
  std::vector<std::pair<double, double>> found;
  for (const Layout& layout :
       every_layout(ranks, std::max<int64_t>(1, config.model.num_experts.value_or(0)))) {
    layout.write_to(config);
    for (Config one : every_batch_and_schedule(config)) {
      for (const auto& [mode, option] :
           {std::pair("none", "2"), {"selective", "2"}, {"selective", "op"}, {"full", "2"}}) {
        one.activation_checkpoint = {.mode = mode, .selective_ac_option = option};
        try {
          trainer::resolve_layout(one, ranks);
        } catch (const InputError&) {
          continue;
        }
        const Estimate estimate = Estimate::of(one, machine);
        found.emplace_back(estimate.memory_bytes, estimate.tokens_per_second);
      }
    }
  }
  return found;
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
  const Config config = small_config(
      "fsdp=1",
      concat("--model.dim=2048 --model.n_heads=16 --model.n_layers=6 --model.ffn_hidden_dim=8192 "
             "--model.vocab_size=32000 --training.local_batch_size=1 ",
             flags));
  Machine machine = Machine::named("h100", config, ranks, ranks_per_machine);
  machine.runtime_bytes = machine.bytes_per_group = 0x1p26;
  auto all = exhaust(config, ranks, machine);
  ASSERT_GT(all.size(), 50);
  std::ranges::sort(all);
  // From a device that only the leanest fit, to one that all do.
  for (const double share : {0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0}) {
    const double room = all[std::llround(share * static_cast<double>(all.size() - 1))].first;
    double best = 0;
    for (const auto& [bytes, speed] : all) best = std::max(best, bytes <= room ? speed : 0);
    machine.memory_bytes = (room + 1) / 0.95;
    const std::vector<Estimate> ranking = trainer::search_layouts(config, ranks, machine);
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

}  // namespace
}  // namespace meshtrain::test
