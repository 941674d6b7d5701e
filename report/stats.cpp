#include "report/stats.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "device/transfer.h"

namespace meshtrain::report {
namespace {

/// The values of all ranks, on the host.
struct GatheredValues {
  std::vector<double> sums;
  std::vector<at::Tensor> by_rank;
};

GatheredValues gather_values(const std::vector<LocalValue>& values, const parallel::Group& group) {
  // The tensors take the first rows of the all-gather, so that one upload brings all the rest.
  std::vector<int64_t> rows;
  const int64_t tensors = std::ranges::count_if(
      values, [](const LocalValue& value) { return std::holds_alternative<at::Tensor>(value); });
  std::vector<at::Tensor> on_device;
  std::vector<double> on_host;
  for (const LocalValue& value : values) {
    if (const auto* tensor = std::get_if<at::Tensor>(&value)) {
      rows.push_back(std::ssize(on_device));
      on_device.push_back(*tensor);
    } else {
      rows.push_back(tensors + std::ssize(on_host));
      on_host.push_back(std::get<double>(value));
    }
  }
  const at::Tensor from_host = at::from_blob(on_host.data(), {std::ssize(on_host)}, at::kDouble);
  const at::Tensor local =
      at::cat({at::stack(on_device), device::upload(from_host, on_device.at(0).device())});
  const at::Tensor all = group.stack(local).cpu().t();
  const std::vector<double> sums = to_vector(all.sum(1));
  GatheredValues gathered;
  for (const int64_t row : rows) {
    gathered.sums.push_back(sums[row]);
    gathered.by_rank.push_back(all[row]);
  }
  return gathered;
}

}  // namespace

void Stats::reduce(const Totals& local, const parallel::Group& world_group) {
  std::vector<LocalValue> values{local.cross_entropy, local.gradient_squares, local.targets};
  for (const Stat& stat : stats_) {
    if (!stat.local) continue;
    values.push_back(*stat.local);
    if (stat.reduction == Reduction::kRatio) values.push_back(stat.count);
  }
  const auto [sums, by_rank] = gather_values(values, world_group);

  targets = std::llround(sums[2]);
  loss = sums[0] / divisor();
  grad_norm = std::sqrt(sums[1]) / divisor();
  size_t next = 3;
  for (Stat& stat : stats_) {
    if (!stat.local) continue;
    const at::Tensor& of_ranks = by_rank[next];
    const double sum = sums[next++];
    if (stat.reduction == Reduction::kMax) {
      stat.value = std::ranges::max(to_vector(of_ranks));
    } else if (stat.reduction == Reduction::kPerTarget) {
      stat.value = sum / divisor();
    } else if (const double count = sums[next++]; count > 0) {
      stat.value = sum / count;
    }
  }
}

Stat* Stats::find(const std::string& name) {
  const auto stat = std::ranges::find(stats_, name, &Stat::name);
  return stat == stats_.end() ? nullptr : &*stat;
}

std::optional<double> Stats::value(const std::string& name) const {
  const auto stat = std::ranges::find(stats_, name, &Stat::name);
  return stat == stats_.end() ? std::nullopt : stat->value;
}

bool Stats::is_finite() const { return std::isfinite(loss + grad_norm); }

double Stats::divisor() const { return static_cast<double>(std::max<int64_t>(targets, 1)); }

std::vector<double> sum_over_ranks(const std::vector<LocalValue>& values,
                                   const parallel::Group& world_group) {
  return gather_values(values, world_group).sums;
}

std::vector<double> to_vector(const at::Tensor& values) {
  const at::Tensor dense = values.cpu().contiguous();
  const std::span elements(dense.const_data_ptr<double>(), dense.numel());
  return {elements.begin(), elements.end()};
}

}  // namespace meshtrain::report
