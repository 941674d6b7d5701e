#include "trainer/setup/layout.h"

#include <array>
#include <charconv>
#include <numeric>

#include "diagnostics/error.h"

namespace meshtrain::trainer {
namespace {

struct Degree {
  const char* name;
  const char* mesh_dimension;  ///< null if it adds no ranks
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
    MESHTRAIN_DEGREE(ep, nullptr, expert_parallel_degree),
    MESHTRAIN_DEGREE(etp, nullptr, expert_tensor_parallel_degree),
};
constexpr int64_t kMostRanks = 1 << 20;

}  // namespace

Layout Layout::parse(const std::string& text) {
  const auto refusal = [&] {
    return InputError(
        "the layout \"", text,
        "\" must name degrees of pp, ddp, fsdp, cp, tp, ep and etp, as in fsdp=2,tp=2");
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
        layout.*degree->in_layout != 1 ||
        int64_t{value} * (degree->mesh_dimension == nullptr ? 1 : layout.world_size()) >
            kMostRanks) {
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
    if (degree.mesh_dimension == nullptr) continue;
    axes.push_back({.name = degree.mesh_dimension, .size = this->*degree.in_layout});
  }
  return parallel::DeviceMesh(axes);
}

parallel::DeviceMesh Layout::expert_mesh() const {
  return parallel::DeviceMesh({{"pp", pp},
                               {"dp_replicate", ddp},
                               {"efsdp", fsdp * cp * tp / ep / etp},
                               {"ep", ep},
                               {"etp", etp}});
}

std::string Layout::describe() const {
  std::vector<std::string> parts;
  for (const Degree& degree : kDegrees) {
    if (this->*degree.in_layout > 1)
      parts.push_back(concat(degree.name, "=", this->*degree.in_layout));
  }
  return parts.empty() ? "1 rank" : join(parts, ",");
}

void resolve_shard_degree(Config::Parallelism& degrees, int world_size) {
  int64_t product = 1;
  std::vector<std::string> given;
  for (const Degree& degree : kDegrees) {
    const int64_t value = degrees.*degree.in_config;
    if (value <= 1 || degree.mesh_dimension == nullptr) continue;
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

int fewest_ranks(const Config::Parallelism& degrees) {
  const auto times = [](int64_t a, int64_t b) { return std::min(a * b, kMostRanks); };
  int64_t stage = times(degrees.context_parallel_degree, degrees.tensor_parallel_degree);
  stage = degrees.data_parallel_shard_degree == -1
              ? std::lcm(stage, times(degrees.expert_parallel_degree,
                                      degrees.expert_tensor_parallel_degree))
              : times(stage, degrees.data_parallel_shard_degree);
  return static_cast<int>(times(times(stage, 1), times(degrees.pipeline_parallel_degree,
                                                       degrees.data_parallel_replicate_degree)));
}

void fit_batch(Config& config, const Layout& layout) {
  Config::Training& training = config.training;
  if (training.global_batch_size % layout.data_parallel() != 0) {
    throw InputError("training.global_batch_size is ", training.global_batch_size,
                     "; it must be a multiple of the ", layout.data_parallel(),
                     " data-parallel ranks");
  }
  int64_t per_rank = training.global_batch_size / layout.data_parallel();
  for (const Config::Stage& stage : training.stages) {
    per_rank = std::gcd(per_rank, stage.global_batch_size.value_or(0) / layout.data_parallel());
  }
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
