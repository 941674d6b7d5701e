#include "trainer/setup/layout.h"

#include <array>
#include <charconv>
#include <numeric>

#include "diagnostics/error.h"
#include "parallel/pipeline/simulator.h"
#include "trainer/setup/model_sizes.h"
#include "trainer/setup/parallelize.h"

namespace meshtrain::trainer {
namespace {

struct Degree {
  const char* name;
  const char* mesh_dimension;
  const char* key;
  int Layout::* in_layout;
  int64_t Config::Parallelism::* in_config;
};

#define MESHTRAIN_DEGREE(name, dimension, key) \
  Degree { #name, dimension, #key, &Layout::name, &Config::Parallelism::key }
constexpr std::array kDegrees{
    MESHTRAIN_DEGREE(pp, "pp", pipeline_parallel_degree),
    MESHTRAIN_DEGREE(ddp, "dp_replicate", data_parallel_replicate_degree),
    MESHTRAIN_DEGREE(fsdp, "dp_shard", data_parallel_shard_degree),
    MESHTRAIN_DEGREE(cp, "cp", context_parallel_degree),
    MESHTRAIN_DEGREE(tp, "tp", tensor_parallel_degree),
};
constexpr int64_t kMostRanks = 1 << 20;

void resolve_shard_degree(Config::Parallelism& degrees, int world_size) {
  int64_t product = 1;
  std::vector<std::string> given;
  for (const Degree& degree : kDegrees) {
    const int64_t value = degrees.*degree.in_config;
    if (value <= 1) continue;
    product = std::min(product * value, kMostRanks + 1);
    given.push_back(concat("parallelism.", degree.key, " = ", value));
  }
  const bool fills = degrees.data_parallel_shard_degree == -1;
  if (fills ? world_size % product != 0 : world_size != product) {
    throw InputError(
        given.empty() ? "parallelism.data_parallel_shard_degree = 1" : join(given, " x "),
        " needs ", fills ? "a multiple of " : "", product, " ranks, but the run has ", world_size,
        ". Use --nproc ", product, ", or change the degrees");
  }
  if (fills) degrees.data_parallel_shard_degree = world_size / product;
}

void check_sequence_and_heads(const Config& config, const Layout& layout, int64_t seq_len,
                              const char* key) {
  if (layout.cp > 1 && seq_len % (int64_t{2} * layout.cp) != 0) {
    throw InputError(key, " is ", seq_len,
                     "; with parallelism.context_parallel_degree = ", layout.cp,
                     " it must be a multiple of ", 2 * layout.cp);
  }
  const int64_t heads = sizes_of(config.model).n_heads;
  const auto works = [&](int64_t tp) { return heads % tp == 0 && seq_len / layout.cp % tp == 0; };
  if (works(layout.tp)) return;
  std::vector<int64_t> working;
  for (int64_t tp = 1; tp <= heads; ++tp) {
    if (works(tp)) working.push_back(tp);
  }
  throw InputError("parallelism.tensor_parallel_degree is ", layout.tp,
                   "; it must divide both model.n_heads = ", heads, " and ", key,
                   layout.cp > 1 ? " / cp" : "", " = ", seq_len / layout.cp,
                   ". These degrees would work: ", join(working));
}

void resolve_batch(Config& config, const Layout& layout) {
  Config::Training& training = config.training;
  const int64_t covered = training.local_batch_size * layout.data_parallel();
  if (training.global_batch_size == -1) training.global_batch_size = covered;
  if (training.global_batch_size % covered != 0) {
    const bool divides = training.global_batch_size % layout.data_parallel() == 0;
    const int64_t fitting =
        std::gcd(training.global_batch_size / layout.data_parallel(), training.local_batch_size);
    throw InputError(
        "training.global_batch_size is ", training.global_batch_size, "; it must be a multiple of ",
        covered, ", which is training.local_batch_size = ", training.local_batch_size, " times ",
        layout.data_parallel(), " data-parallel ranks",
        divides ? concat(". training.local_batch_size = ", fitting, " gives the same run") : "");
  }
  if (training.local_batch_size % micro_batch_size(config) != 0) {
    throw InputError("parallelism.pipeline_parallel_microbatch_size is ", micro_batch_size(config),
                     "; it must divide training.local_batch_size = ", training.local_batch_size);
  }
}

}  // namespace

Layout Layout::parse(const std::string& text) {
  const auto refusal = [&] {
    return InputError("the layout \"", text,
                      "\" must name degrees of pp, ddp, fsdp, cp and tp, as in fsdp=2,tp=2");
  };
  Layout layout;
  std::string plain = lowercase(text);
  std::erase(plain, ' ');
  std::istringstream items(plain);
  for (std::string item; std::getline(items, item, ',');) {
    const std::string name = item.substr(0, item.find('='));
    const auto* degree = std::ranges::find(kDegrees, name, &Degree::name);
    int value = 0;
    std::from_chars(item.data() + std::min(item.size(), name.size() + 1), item.data() + item.size(),
                    value);
    if (degree == kDegrees.end() || value < 1 || item != concat(name, "=", value) ||
        layout.*degree->in_layout != 1 || int64_t{value} * layout.world_size() > kMostRanks) {
      throw refusal();
    }
    layout.*degree->in_layout = value;
  }
  if (plain.empty()) throw refusal();
  return layout;
}

Layout Layout::of(const Config& config) {
  Layout layout;
  for (const Degree& degree : kDegrees) {
    layout.*degree.in_layout = static_cast<int>(config.parallelism.*degree.in_config);
  }
  return layout;
}

void Layout::write_to(Config& config) const {
  for (const Degree& degree : kDegrees)
    config.parallelism.*degree.in_config = this->*degree.in_layout;
}

parallel::DeviceMesh Layout::mesh() const {
  std::vector<parallel::DeviceMesh::Axis> axes;
  axes.reserve(kDegrees.size());
  for (const Degree& degree : kDegrees) {
    axes.push_back({.name = degree.mesh_dimension, .size = this->*degree.in_layout});
  }
  return parallel::DeviceMesh(axes);
}

std::string Layout::describe() const {
  std::vector<std::string> parts;
  for (const Degree& degree : kDegrees) {
    if (this->*degree.in_layout > 1)
      parts.push_back(concat(degree.name, "=", this->*degree.in_layout));
  }
  return parts.empty() ? "1 rank" : join(parts, ",");
}

void resolve_layout(Config& config, int world_size) {
  resolve_shard_degree(config.parallelism, world_size);
  const Layout layout = Layout::of(config);
  check_sequence_and_heads(config, layout, config.training.seq_len, "training.seq_len");
  if (config.validation.enable) {
    check_sequence_and_heads(config, layout, config.validation.seq_len, "validation.seq_len");
  }
  resolve_batch(config, layout);
  fsdp_options(config);
  parallel::simulate(plan_pipeline(config, *build_model(config.model)).schedule,
                     parallel::FirstLaunch::kWaitsForTransfers);
}

void fit_batch(Config& config, const Layout& layout) {
  Config::Training& training = config.training;
  if (training.global_batch_size % layout.data_parallel() != 0) {
    throw InputError("training.global_batch_size is ", training.global_batch_size,
                     "; it must be a multiple of the ", layout.data_parallel(),
                     " data-parallel ranks");
  }
  const int64_t per_rank = training.global_batch_size / layout.data_parallel();
  while (per_rank % training.local_batch_size != 0) --training.local_batch_size;
  int64_t& micro_batch = config.parallelism.pipeline_parallel_microbatch_size;
  micro_batch = std::gcd(micro_batch, training.local_batch_size);
}

int64_t micro_batch_size(const Config& config) {
  return config.parallelism.pipeline_parallel_degree > 1
             ? config.parallelism.pipeline_parallel_microbatch_size
             : config.training.local_batch_size;
}

}  // namespace meshtrain::trainer
