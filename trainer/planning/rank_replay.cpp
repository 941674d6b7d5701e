#include "trainer/planning/rank_replay.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

namespace meshtrain::trainer {
namespace {

using parallel::Action;
using parallel::Traffic;

constexpr int64_t kFloatBytes = 4;

int64_t total_of(const BytesByKind& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), int64_t{0});
}

/// Those of an element of the gradient while it is summed.
int64_t sum_bytes_of(const nn::Parameter& parameter) {
  constexpr int64_t kLimbBytes = 8;
  return parameter.gradient_limbs() == 0 ? kFloatBytes : kLimbBytes * parameter.gradient_limbs();
}

class Account {
 public:
  void take(MemoryKind kind, int64_t bytes) {
    live_.at(kind) += bytes;
    if (total_of(live_) > step.peak_bytes()) step.at_peak = live_;
  }
  void give_back(MemoryKind kind, int64_t bytes) { live_.at(kind) -= bytes; }

  RankStep step;
  int64_t repeats = 1;  ///< how many passes the current one stands for

 private:
  BytesByKind live_{};
};

/// The ranks that FSDP shards a parameter over, and those that replicate it.
struct DataDegrees {
  int shards;
  int replicas;
};

DataDegrees degrees_of(const nn::Parameter& parameter, const Replay& replay) {
  const auto& mesh = replay.rehearsal.layouts->at(&parameter).data_mesh;
  if (!mesh) return {.shards = replay.shard_degree, .replicas = replay.replicas};
  const int shards = mesh->size(mesh->ndim() - 1);
  return {.shards = shards, .replicas = mesh->size() / shards};
}

parallel::FlatLayout flat_layout(const std::vector<nn::Parameter*>& members, const Replay& replay) {
  return {members, *replay.rehearsal.layouts, 0, degrees_of(*members.front(), replay).shards};
}

/// The buffers and collectives of a ParamGroup.
class CountedGroup final : public parallel::ShardedGroup {
 public:
  CountedGroup(const std::vector<nn::Parameter*>& members, const parallel::FlatLayout& flat,
               const Replay& replay, Account& account)
      : account_(&account),
        degree_(flat.degree),
        replicas_(degrees_of(*members.front(), replay).replicas),
        value_bytes_(static_cast<int64_t>(
            c10::elementSize(members.front()->dtype_for(replay.rehearsal.dtype)))),
        sum_bytes_(sum_bytes_of(*members.front())),
        shard_(flat.shard_numel),
        all_shards_(degree_ == 1 ? 0 : degree_ * shard_),
        whole_(flat.shards_line_up() ? all_shards_ : flat.whole_numel),
        rearranges_(!flat.shards_line_up()),
        copies_beside_(rearranges_ && replay.on_gpu),
        // Gloo's reduce-scatter is made of sends, and holds what each peer has sent.
        received_(replay.on_gpu ? 0 : (degree_ - 1) * shard_) {
    account.step.own_parameters += shard_;
    account.take(kWeights,
                 shard_ * (kFloatBytes + (value_bytes_ < kFloatBytes ? value_bytes_ : 0)));
    for (size_t i = 0; i < members.size(); ++i) {
      const auto shard = static_cast<double>(flat.slots[i].padded_shard_numel);
      account.take(kOptimizer, kFloatBytes * std::llround(state_elements(replay.optimizer,
                                                                         *members[i], shard)));
    }
  }

  void start_gather() override {
    if (std::exchange(is_gathering_, true)) return;
    hold(weights_held_, all_shards_ * value_bytes_);
    if (copies_beside_) hold(copy_held_, whole_ * value_bytes_);
    send_shards(value_bytes_);
  }

  void gather() override {
    start_gather();
    if (std::exchange(is_whole_, true) || !rearranges_) return;
    hold(copy_held_, 0);
    hold(weights_held_, whole_ * value_bytes_);
  }

  void release() override {
    is_gathering_ = is_whole_ = false;
    hold(weights_held_, 0);
    hold(copy_held_, 0);
  }

  void open_gradients() override {
    if (!std::exchange(has_shard_gradient_, true)) account_->take(kGradients, shard_ * sum_bytes_);
    if (open_held_ == 0) hold(open_held_, whole_ * sum_bytes_);
  }

  void start_reduction(bool then_across_replicas) override {
    finish_reduction();
    open_gradients();
    const int64_t sum = degree_ > 1 && std::exchange(holds_a_sum_, true) ? shard_ : 0;
    if (!rearranges_ || copies_beside_) hold(open_held_, 0);
    const int64_t copied_from = copies_beside_ ? whole_ : 0;
    hold(reducing_held_, (copied_from + all_shards_ + received_ + sum) * sum_bytes_);
    hold(open_held_, 0);
    send_shards(sum_bytes_);
    if (then_across_replicas)
      account_->step.sent[kDdp] += Traffic::of_all_reduce(shard_ * sum_bytes_, replicas_);
  }

  void finish_reduction() override { hold(reducing_held_, 0); }

  void round_gradients() {
    if (!has_shard_gradient_ || sum_bytes_ == kFloatBytes) return;
    account_->take(kGradients, shard_ * kFloatBytes);
    account_->give_back(kGradients, shard_ * sum_bytes_);
  }

 private:
  /// The new buffer is there before the old one goes.
  void hold(int64_t& held, int64_t bytes) {
    account_->take(kBuffers, bytes);
    account_->give_back(kBuffers, std::exchange(held, bytes));
  }

  void send_shards(int64_t bytes_each) {
    account_->step.sent[kFsdp] +=
        account_->repeats * Traffic::of_gather_or_scatter(shard_ * bytes_each, degree_);
    if (rearranges_) account_->step.fsdp_bytes_copied += account_->repeats * whole_ * bytes_each;
    account_->step.fsdp_collectives += degree_ > 1 ? account_->repeats : 0;
  }

  Account* account_;
  int64_t degree_;
  int64_t replicas_;
  int64_t value_bytes_;
  int64_t sum_bytes_;
  // In elements.
  int64_t shard_;
  int64_t all_shards_;
  int64_t whole_;
  bool rearranges_;
  bool copies_beside_;
  int64_t received_;

  bool is_gathering_ = false;
  bool is_whole_ = false;
  bool has_shard_gradient_ = false;
  bool holds_a_sum_ = false;
  int64_t weights_held_ = 0;
  int64_t copy_held_ = 0;
  int64_t open_held_ = 0;
  int64_t reducing_held_ = 0;
};

class RankReplay {
 public:
  RankReplay(Replay& replay, int pipeline_rank)
      : replay_(&replay),
        rank_(pipeline_rank),
        order_(
            *replay.rehearsal.model, replay.pipeline->stages_of(rank_), replay.fsdp,
            [this](const std::vector<nn::Parameter*>& members) { return add_group(members); },
            *replay.rehearsal.layouts) {
    for (const parallel::UnitRange& stage : replay.pipeline->stages_of(rank_)) {
      for (int unit = stage.begin; unit < stage.end; ++unit) {
        for (const nn::Buffer* buffer : replay.rehearsal.model->unit(unit).buffers()) {
          account_.take(kWeights, kFloatBytes * buffer->numel());
        }
      }
    }
  }

  RankStep step() {
    // The passes between the first and the last are all alike.
    const int64_t passes = replay_->passes;
    if (passes > 1) run_pass(1, false);
    if (passes > 2) run_pass(passes - 2, false);
    run_pass(1, true);
    order_.finish_reductions();
    count_last_sums();
    for (const auto& group : groups_) group->round_gradients();
    count_whole_matrices();
    return account_.step;
  }

 private:
  parallel::ShardedGroup* add_group(const std::vector<nn::Parameter*>& members) {
    parameters_.insert(parameters_.end(), members.begin(), members.end());
    return groups_
        .emplace_back(std::make_unique<CountedGroup>(members, flat_layout(members, *replay_),
                                                     *replay_, account_))
        .get();
  }

  const UnitCost& cost_of(int unit) {
    const int like = replay_->first_of_kind.at(unit);
    const auto [entry, is_new] = replay_->costs.try_emplace({like, order_.keep_of(unit)});
    if (is_new) entry->second = price(like, order_.keep_of(unit));
    return entry->second;
  }

  UnitCost price(int unit, nn::Keep keep) {
    const Rehearsal& rehearsal = replay_->rehearsal;
    try {
      if (replay_->rehearses) return rehearse(rehearsal, unit, keep);
    } catch (const std::exception& error) {
      const std::string_view cause = error.what();
      replay_->unpriced.emplace(rehearsal.model->label_of(unit),
                                cause.substr(0, std::min(cause.find('\n'), cause.find(". "))));
    }
    return least_cost(rehearsal, unit, keep);
  }

  void spend(const PassCost& cost) {
    account_.take(kActivations, cost.peak_bytes);
    account_.give_back(kActivations, cost.peak_bytes - cost.kept_bytes);
    RankStep& step = account_.step;
    for (size_t axis = 0; axis < step.sent.size(); ++axis)
      step.sent.at(axis) += account_.repeats * cost.sent.at(axis);
    step.tp_bytes_in_pieces += account_.repeats * cost.tp_bytes_in_pieces;
    const auto repeats = static_cast<double>(account_.repeats);
    step.product_flops += repeats * cost.product_flops;
    step.attention_flops += repeats * cost.attention_flops;
    step.written_bytes += repeats * static_cast<double>(cost.written_bytes);
  }

  void compute(const Action& action, bool last_pass) {
    const parallel::UnitRange units = replay_->pipeline->stages[action.stage];
    const parallel::Reduce reduce = replay_->pipeline->reduce_after(action, last_pass);
    const auto backward = [&](int unit) { spend(cost_of(unit).backward); };
    if (action.kind == Action::Kind::kForward) {
      order_.forward(units, nn::Gradients::kOn, [&](int unit) { spend(cost_of(unit).forward); });
    } else if (action.kind == Action::Kind::kBackward) {
      order_.backward(units, reduce, backward);
    } else if (action.kind == Action::Kind::kBackwardInputs) {
      order_.backward_inputs(units, backward);
    } else {
      order_.backward_weights(units, reduce,
                              [&](int unit) { spend(cost_of(unit).weight_gradients); });
    }
  }

  void run_pass(int64_t repeats, bool last) {
    account_.repeats = repeats;
    int64_t gradients_sent = 0;
    for (const Action& action : replay_->pipeline->schedule.actions[rank_]) {
      if (action.computes()) {
        compute(action, last);
        continue;
      }
      const parallel::UnitRange units = replay_->pipeline->stages[action.stage];
      const bool at_end = action.sends() != action.moves_gradient();
      const int64_t bytes =
          stream_bytes(replay_->rehearsal, (at_end ? units.end : units.begin) - 1);
      if (action.sends()) {
        account_.step.sent[kPp] += repeats * bytes;
        account_.take(kActivations, bytes);
      }
      // A sent activation goes when its gradient comes, and sent gradients when the pass ends.
      if (action.kind == Action::Kind::kReceiveGradient) account_.give_back(kActivations, bytes);
      if (action.kind == Action::Kind::kSendGradient) gradients_sent += bytes;
    }
    account_.give_back(kActivations, gradients_sent);
  }

  /// The all-reduces of partial gradients, and of a weight that is tied across ranks.
  void count_last_sums() {
    const Rehearsal& rehearsal = replay_->rehearsal;
    std::map<int, int64_t> partial_bytes;  // by the number of ranks that add them
    for (nn::Parameter* parameter : parameters_) {
      if (parameter->is_frozen()) continue;
      const int64_t bytes =
          sum_bytes_of(*parameter) * flat_layout({parameter}, *replay_).shard_numel;
      const parallel::ParameterLayout& layout = rehearsal.layouts->at(parameter);
      if (layout.partial_gradient) partial_bytes[layout.spec.mesh().size()] += bytes;
      account_.step.sent[kPp] +=
          Traffic::of_all_reduce(bytes, std::ssize(replay_->holders.at(parameter->name())));
    }
    for (const auto& [ranks, bytes] : partial_bytes) {
      account_.step.sent[kTp] += Traffic::of_all_reduce(bytes, ranks);
    }
  }

  /// The stage's ranks take them in rounds of one each, and a round lasts as long as its largest.
  void count_whole_matrices() {
    if (replay_->optimizer == nullptr) return;
    const auto value_bytes = static_cast<int64_t>(c10::elementSize(replay_->rehearsal.dtype));
    std::vector<double> flops;
    int64_t scratch = 0;
    for (nn::Parameter* parameter : parameters_) {
      const auto work = replay_->optimizer->whole_matrix_work(*parameter, replay_->on_gpu);
      if (parameter->is_frozen() || work.matrices == 0) continue;
      flops.insert(flops.end(), work.matrices, work.flops_each);
      scratch = std::max(scratch, work.scratch_elements * value_bytes);
      account_.step.optimizer_bytes += value_bytes * flat_layout({parameter}, *replay_).shard_numel;
    }
    std::ranges::sort(flops, std::greater());
    const int ranks = replay_->shard_degree * replay_->replicas * replay_->rehearsal.tensor_degree;
    for (size_t i = 0; i < flops.size(); i += ranks) account_.step.optimizer_flops += flops[i];
    // With replicas, a round's results take more than a rank's share of one matrix each.
    if (replay_->replicas > 1)
      scratch += std::min(account_.step.optimizer_bytes, scratch * replay_->replicas / 2);
    account_.take(kBuffers, scratch);
    account_.give_back(kBuffers, scratch);
  }

  Replay* replay_;
  int rank_;
  Account account_;
  std::vector<nn::Parameter*> parameters_;
  std::vector<std::unique_ptr<CountedGroup>> groups_;
  parallel::UnitOrder order_;  // last, since it has the groups made
};

}  // namespace

int64_t RankStep::peak_bytes() const { return total_of(at_peak); }

double state_elements(const optim::Optimizer* optimizer, const nn::Parameter& parameter,
                      double shard_numel) {
  if (parameter.is_frozen()) return 0;
  if (optimizer == nullptr) return 2 * shard_numel;
  double elements = 0;
  for (const optim::StateSpec& state : optimizer->state_of(parameter)) {
    elements +=
        state.shape ? static_cast<double>(c10::multiply_integers(*state.shape)) : shard_numel;
  }
  return elements;
}

RankStep replay_rank(Replay& replay, int pipeline_rank) {
  if (replay.first_of_kind.empty()) replay.first_of_kind = first_of_each_kind(replay.rehearsal);
  if (replay.holders.empty()) replay.holders = replay.pipeline->holders(*replay.rehearsal.model);
  return RankReplay(replay, pipeline_rank).step();
}

}  // namespace meshtrain::trainer
