#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <set>

#include "apps/train/check/checks.h"
#include "checkpoint/manifest.h"
#include "device/gpu.h"
#include "diagnostics/stamp.h"
#include "diagnostics/stopwatch.h"
#include "diagnostics/text.h"
#include "kernels/detail/gemm_rate.h"
#include "trainer/hardware.h"

namespace meshtrain::app {
namespace {

/// Other work can slow anything for a moment, so a suspect is measured again, and its best counts.
constexpr int kMostRounds = 3;
// Below these shares of the median, a rank or a link is named.
constexpr double kSlowRank = 0.6;
constexpr double kSlowLink = 0.25;

std::vector<double> share_numbers(const parallel::Group& world_group, double local) {
  std::vector<double> numbers;
  for (const std::string& text : world_group.share(exact(local)))
    numbers.push_back(std::stod(text));
  return numbers;
}

double nth_smallest(std::vector<double> values, size_t place) {
  std::ranges::sort(values);
  return values.at(place);
}

std::string in_flops(double rate) {
  return rate < 1e12 ? fixed(rate / 1e9, 1) + " GFLOP/s" : fixed(rate / 1e12, 1) + " TFLOP/s";
}

std::string in_bytes(double rate) { return fixed(rate / 1e9, 2) + " GB/s"; }

/// Returns the best time of five runs. Reading from `result` synchronizes with the GPU.
double best_seconds(const std::function<parallel::Wait()>& start, const at::Tensor& result) {
  double best = INFINITY;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const Stopwatch stopwatch;
    start()();
    result.flatten()[0].item();
    best = std::min(best, stopwatch.seconds());
  }
  return best;
}

/// Returns a side that reaches the device's rate, which takes a GEMM of some milliseconds.
int64_t gemm_side(const at::TensorOptions& compute) {
  int64_t side = 512;
  while (side < 8192 &&
         2 * std::pow(side, 3) / kernels::measure_gemm_flops(compute, side, 0) < 0.004)
    side *= 2;
  return side;
}

void check_gemms(const CheckedRank& rank, const std::vector<std::string>& hosts,
                 Findings& findings) {
  const parallel::Group& world_group = rank.world_group;
  const auto side = static_cast<int64_t>(
      std::ranges::max(share_numbers(world_group, static_cast<double>(gemm_side(rank.compute)))));
  // Ranks that would compete for a core or a GPU take turns.
  const auto my_turn = static_cast<double>(
      rank.shares_device
          ? std::count(hosts.begin(), hosts.begin() + world_group.rank(), hosts[world_group.rank()])
          : 0);
  const double last_turn = std::ranges::max(share_numbers(world_group, my_turn));
  double best = 0;
  std::vector<double> rates;
  double median = 0;
  std::vector<std::string> slow;
  for (int round = 0; round < kMostRounds && (round == 0 || !slow.empty()); ++round) {
    for (int turn = 0; turn <= last_turn; ++turn) {
      if (turn == my_turn)
        best = std::max(best, kernels::measure_gemm_flops(rank.compute, side, 0.4));
      world_group.barrier();
    }
    rates = share_numbers(world_group, best);
    // This is the upper median, so that one of two ranks can count as slow.
    median = nth_smallest(rates, rates.size() / 2);
    slow.clear();
    for (int other = 0; other < world_group.size(); ++other) {
      if (rates[other] >= kSlowRank * median) continue;
      slow.push_back(concat("rank ", other, " on ", hosts[other], " is slow, at ",
                            in_flops(rates[other]), "; "));
    }
  }
  const c10::Device device = rank.compute.device();
  findings.measured = {
      .device = device.is_cuda() ? device::gpu_properties(device.index()).name : "cpu",
      .dtype = checkpoint::dtype_name(rank.compute.dtype().toScalarType()),
      .gemm_flops = median};
  const auto [least, most] = std::ranges::minmax(rates);
  findings.add(
      "speed of GEMMs", slow.empty(),
      concat(join(slow, ""), "the median rank has ", in_flops(median), " on matrices of ", side,
             rates.size() > 1 ? concat(", from ", in_flops(least), " to ", in_flops(most)) : ""));
}

/// Returns the number of float32 values in one benchmark message.
int64_t values_to_send(const CheckedRank& rank) {
  return rank.compute.device().is_cuda() && !rank.keys.share_gpu ? 1 << 24 : 1 << 20;
}

void check_collectives(const CheckedRank& rank, const parallel::Group& group, Findings& findings) {
  const int64_t size = group.size();
  const at::TensorOptions floats = rank.compute.dtype(at::kFloat);
  const at::Tensor local = at::full({values_to_send(rank) / size}, group.rank(), floats);
  const at::Tensor all = local.new_empty({size, local.numel()});
  const at::Tensor ranks = at::arange(size, floats).unsqueeze(1);
  const int64_t sent =
      parallel::Traffic::of_gather_or_scatter(static_cast<int64_t>(local.nbytes()), size);
  const auto report = [&](const char* name, int64_t bytes, double seconds,
                          const at::Tensor& agrees) {
    const double slowest = std::ranges::max(share_numbers(rank.world_group, seconds));
    findings.add_from_each(
        rank.world_group, name, agrees.all().item<bool>() ? "" : "its result is wrong",
        concat(in_bytes(static_cast<double>(bytes) / slowest), " sent by each rank, on ",
               byte_size(static_cast<int64_t>(all.nbytes()))));
  };
  double seconds = best_seconds([&] { return group.all_gather(all, local); }, all);
  report("all-gather", sent, seconds, all.eq(ranks));
  all.copy_(ranks.remainder(64));  // small enough for exact sums
  seconds = best_seconds([&] { return group.reduce_scatter(local, all); }, local);
  report("reduce-scatter", sent, seconds, local.eq(group.rank() % 64 * size));
  const at::Tensor sums = all.clone();
  seconds = best_seconds([&] { return group.all_reduce(sums.copy_(all)); }, sums);
  report("all-reduce", 2 * sent, seconds, sums.eq(all.mul(size)));
}

struct Link {
  int first;
  int second;
  bool between_machines;
  int turn;  ///< the round in which it is measured; a rank has one link per round
  double rate = 0;
};

/// Returns the links to measure: from each rank to the next, and to the same local rank on the next
/// machine, which exercises each rank's own path to the network.
std::vector<Link> links_among(int ranks, int ranks_per_machine) {
  std::set<std::pair<int, int>> pairs;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const int distance : {1, ranks_per_machine}) {
      const int other = (rank + distance) % ranks;
      if (other != rank) pairs.insert(std::minmax(rank, other));
    }
  }
  std::vector<Link> links;
  std::vector<std::set<int>> busy(ranks);
  for (const auto& [first, second] : pairs) {
    int turn = 0;
    while (busy[first].contains(turn) || busy[second].contains(turn)) ++turn;
    busy[first].insert(turn);
    busy[second].insert(turn);
    links.push_back({first, second, first / ranks_per_machine != second / ranks_per_machine, turn});
  }
  return links;
}

void measure_links(const CheckedRank& rank, const parallel::Group& group,
                   std::vector<Link>& links) {
  const at::Tensor outgoing = at::full({values_to_send(rank)}, 1, rank.compute.dtype(at::kFloat));
  const at::Tensor incoming = outgoing.clone();
  const int last_turn = std::ranges::max(links, {}, &Link::turn).turn;
  for (int turn = 0; turn <= last_turn; ++turn) {
    double local_rate = 0;
    for (const Link& link : links) {
      if (link.turn != turn || (link.first != group.rank() && link.second != group.rank()))
        continue;
      const int peer = link.first + link.second - group.rank();
      const auto swap = [&] { return group.exchange({{outgoing, peer}}, {{incoming, peer}}); };
      local_rate = static_cast<double>(outgoing.nbytes()) / best_seconds(swap, incoming);
    }
    const std::vector<double> rates = share_numbers(rank.world_group, local_rate);
    for (Link& link : links) {
      if (link.turn == turn)
        link.rate = std::max(link.rate, std::min(rates[link.first], rates[link.second]));
    }
  }
}

/// Compares the links of one kind. Returns the names of the slow ones, and adds to `summary`
/// and `measured`.
std::string find_slow_links(const std::vector<Link>& links, bool between_machines,
                            const std::vector<std::string>& hosts,
                            std::vector<std::string>& summary, planner::Calibration& measured) {
  std::vector<double> rates;
  for (const Link& link : links) {
    if (link.between_machines == between_machines) rates.push_back(link.rate);
  }
  if (rates.empty()) return "";
  // This is the lower median, since GPUs that are bridged in pairs have as many fast links as slow.
  const double median = nth_smallest(rates, (rates.size() - 1) / 2);
  (between_machines ? measured.network_bytes : measured.link_bytes) = median;
  summary.push_back(concat("the median link ",
                           between_machines ? "between machines" : "within a machine", " carries ",
                           in_bytes(median), " each way"));
  std::string slow;
  for (const Link& link : links) {
    if (link.between_machines != between_machines || link.rate >= kSlowLink * median) continue;
    slow +=
        concat("the link from rank ", link.first, " on ", hosts[link.first], " to rank ",
               link.second, " on ", hosts[link.second], " is slow, at ", in_bytes(link.rate), "; ");
  }
  return slow;
}

void check_links(const CheckedRank& rank, const parallel::Group& group,
                 const std::vector<std::string>& hosts, Findings& findings) {
  std::vector<Link> links =
      links_among(group.size(), std::stoi(rank.world_group.broadcast(concat(rank.ranks_here))));
  std::vector<std::string> summary;
  std::string slow;
  for (int round = 0; round < kMostRounds && (round == 0 || !slow.empty()); ++round) {
    measure_links(rank, group, links);
    summary.clear();
    slow = find_slow_links(links, /*between_machines=*/false, hosts, summary, findings.measured);
    slow += find_slow_links(links, /*between_machines=*/true, hosts, summary, findings.measured);
  }
  findings.add("speed of links", slow.empty(), slow + join(summary, "; "));
}

}  // namespace

void check_speed(const CheckedRank& rank, Findings& findings) {
  const std::vector<std::string> hosts = rank.world_group.share(host_name());
  check_gemms(rank, hosts, findings);
  if (rank.world->size() == 1) return;
  const parallel::Group group = rank.world->everyone("check");
  check_collectives(rank, group, findings);
  check_links(rank, group, hosts, findings);
}

}  // namespace meshtrain::app
