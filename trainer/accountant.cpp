#include "trainer/accountant.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cstring>

#include "device/memory.h"
#include "diagnostics/stamp.h"

namespace meshtrain::trainer {
namespace {

using parallel::Part;

report::Memory memory_of_state(const ParallelModel& model, const Optimizer& optimizer) {
  const auto bytes_in = [](const at::Tensor& tensor) {
    return tensor.defined() ? static_cast<double>(tensor.nbytes()) : 0;
  };
  report::Memory memory;
  for (const parallel::ShardedParameter& sharded : model.sharded().parameters()) {
    memory.weights += bytes_in(sharded.weight.local()) + bytes_in(sharded.compute_copy);
    if (!sharded.parameter->is_frozen()) memory.gradients += bytes_in(sharded.gradient_sum);
  }
  for (const auto& [name, tensor] : optimizer.state_dict(StateUse::kLoad))
    memory.optimizer += bytes_in(tensor.local());
  return memory;
}

void swap_with_peers(std::vector<parallel::Ledger::Starts>& lists, const parallel::Group& group) {
  std::vector<parallel::Message> sends;
  std::vector<parallel::Message> receives;
  for (const auto& [peer, seconds] : lists) {
    sends.push_back({.tensor = at::tensor(seconds, at::kDouble), .peer = peer});
    receives.push_back({.tensor = at::empty({std::ssize(seconds)}, at::kDouble), .peer = peer});
  }
  group.exchange(sends, receives)();
  for (size_t i = 0; i < lists.size(); ++i)
    lists[i].seconds = report::to_vector(receives[i].tensor);
}

}  // namespace

Accountant::Accountant(const ParallelModel& model, const Optimizer& optimizer)
    : model_(&model),
      ledger_(model.world().ledger()),
      group_(model.world().host_group("step times")),
      hosts_(group_.collect(host_name())),
      state_memory_(memory_of_state(model, optimizer)) {}

void Accountant::start() const {
  std::ignore = group_.collect("");
  end_meeting();
}

void Accountant::leave_out(const std::function<void()>& work) const {
  begin_meeting();
  std::ignore = group_.collect("");
  ledger_.stop();
  work();
  start();
}

void Accountant::end_step(int64_t tokens) {
  count_step(tokens, ledger_.seconds());
  // The ledger keeps each of a pipeline's transfers until then, so rare lines would fill memory.
  constexpr int64_t kMostStepsKept = 100;
  if (costs_.steps.count % kMostStepsKept != 0 || model_->spec().mesh.layout.pp == 1) return;
  ledger_.enter(Part::kSync);
  find_bubble();
  ledger_.enter(Part::kOther);
}

std::optional<report::Costs> Accountant::end_logged_step(int64_t tokens) {
  report::RankCosts own{.memory = peak_memory()};
  ledger_.settle();
  begin_meeting();
  find_bubble();
  if (group_.rank() != 0) own.times = ledger_.take();
  const std::vector<std::string> messages =
      group_.collect(std::string(reinterpret_cast<const char*>(&own), sizeof(own)));
  if (group_.rank() == 0) own.times = ledger_.take();
  costs_.timestamp = report::seconds_since_1970();
  end_meeting();
  count_step(tokens, own.times.total());
  report::Costs costs = std::exchange(costs_, {});
  if (group_.rank() != 0) return std::nullopt;

  std::vector<report::RankCosts> ranks(messages.size(), own);
  for (size_t rank = 1; rank < ranks.size(); ++rank) {
    std::memcpy(static_cast<void*>(&ranks[rank]), messages[rank].data(), sizeof(own));
    parallel::Times& times = ranks[rank].times;
    const double in_meetings = std::max(0.0, costs.steps.seconds - times.total());
    times[Part::kSync] += in_meetings;
    times.waited += in_meetings;
  }
  costs.summarize(ranks, model_->spec().mesh.layout.pp);
  costs.slowest_host = hosts_.at(costs.slowest_rank);
  return costs;
}

void Accountant::begin_meeting() const {
  if (group_.rank() != 0) {
    ledger_.stop();
  } else if (group_.size() > 1) {
    ledger_.enter(Part::kSync);
  }
}

void Accountant::end_meeting() const {
  begin_meeting();
  std::ignore = group_.broadcast("");
  ledger_.enter(Part::kOther);
}

/// `ended` is what the ledger had at the step's end.
void Accountant::count_step(int64_t tokens, double ended) {
  constexpr int64_t kStartupSteps = 2;
  const double seconds = ended - costs_.steps.seconds;
  const auto add_to = [&](report::TimedSteps& steps) {
    ++steps.count;
    steps.tokens += tokens;
    steps.seconds += seconds;
  };
  add_to(costs_.steps);
  if (++steps_of_launch_ <= kStartupSteps) add_to(costs_.startup);
  costs_.max_step_seconds = std::max(costs_.max_step_seconds, seconds);
}

void Accountant::find_bubble() const {
  ledger_.find_bubble([&](auto& lists) { swap_with_peers(lists, group_); });
}

// Gradients reuse the room that activations leave, so the activations are what the peak has on top
// of the whole state.
report::Memory Accountant::peak_memory() const {
  const c10::Device device = model_->device();
  auto left = static_cast<double>(device::peak_memory_bytes(device));
  const auto take = [&](double bytes) {
    const double taken = std::clamp(bytes, 0.0, left);
    left -= taken;
    return taken;
  };
  const auto tensors = static_cast<double>(device::peak_tensor_bytes(device));
  return {.weights = take(state_memory_.weights),
          .gradients = take(state_memory_.gradients),
          .optimizer = take(state_memory_.optimizer),
          .activations = take(tensors - state_memory_.total()),
          .runtime = left};
}

}  // namespace meshtrain::trainer
