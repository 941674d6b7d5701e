#include "trainer/choices.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <map>
#include <queue>
#include <span>

#include "device/transfer.h"
#include "diagnostics/progress_bar.h"
#include "kernels/operands.h"

// Lays a task's questions out as rows of tokens, in which a context stands once for all its
// choices.
namespace meshtrain::trainer {
namespace {

/// Choices of one question that see the same context.
struct ChoiceGroup {
  /// Each choice starts with the context's last token, whose logits score its first.
  [[nodiscard]] int64_t tokens() const {
    int64_t count = context_tokens - 1;
    for (const size_t choice : choices) count += std::ssize(question->continuations[choice]);
    return count;
  }

  const data::EncodedQuestion* question;
  int64_t context_tokens;  ///< How many of the context's last tokens are kept.
  std::vector<size_t> choices;
  int64_t first_score;  ///< The question's place in a list of all the task's choices.
  bool is_long;         ///< Whether LongRoPE gives its sequences the long factors.
};
using ChoiceRow = std::vector<ChoiceGroup>;

/// Cuts each context from the left, to `longest_input` with its choice. Without `shares`, each
/// group has one choice. A sequence of more than `longest_short` tokens is long.
std::vector<ChoiceGroup> choice_groups(const data::Task& task, int64_t longest_input, bool shares,
                                       int64_t longest_short) {
  std::vector<ChoiceGroup> groups;
  int64_t first_score = 0;
  for (const data::EncodedQuestion& question : task.questions) {
    std::map<std::tuple<int64_t, size_t, bool>, std::vector<size_t>> alike;
    for (size_t choice = 0; choice < question.continuations.size(); ++choice) {
      const int64_t room = longest_input + 1 - std::ssize(question.continuations[choice]);
      const int64_t kept = std::clamp<int64_t>(room, 1, std::ssize(question.context_of(choice)));
      const bool is_long = kept - 1 + std::ssize(question.continuations[choice]) > longest_short;
      const size_t context = shares && question.choice_contexts.empty() ? 0 : choice;
      alike[{kept, context, is_long}].push_back(choice);
    }
    for (const auto& [key, choices] : alike)
      groups.push_back({&question, std::get<0>(key), choices, first_score, std::get<2>(key)});
    first_score += std::ssize(question.continuations);
  }
  return groups;
}

int64_t tokens_of(const ChoiceRow& row) {
  int64_t count = 0;
  for (const ChoiceGroup& group : row) count += group.tokens();
  return count;
}

/// Deals the groups out evenly to a multiple of `ranks` rows of about `tokens_in_row`.
/// The longest group goes first, and each goes to the row that has the fewest tokens.
std::vector<ChoiceRow> deal_to_rows(std::vector<ChoiceGroup> groups, int64_t tokens_in_row,
                                    int64_t ranks) {
  std::ranges::stable_sort(groups, std::greater(), &ChoiceGroup::tokens);
  const int64_t fewest =
      std::min(std::ssize(groups), kernels::ceil_div(tokens_of(groups), tokens_in_row));
  std::vector<ChoiceRow> rows(kernels::round_up(fewest, ranks));
  using Load = std::pair<int64_t, size_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (size_t row = 0; row < rows.size(); ++row) lightest.emplace(0, row);
  for (ChoiceGroup& group : groups) {
    const auto [tokens, row] = lightest.top();
    lightest.pop();
    lightest.emplace(tokens + group.tokens(), row);
    rows[row].push_back(std::move(group));
  }
  return rows;
}

using Ids = std::vector<int64_t>;

/// Writes a row's tokens, and beside them the same row with the context before each choice.
class RowWriter {
 public:
  void add(const ChoiceGroup& group) {
    const auto context =
        std::span(group.question->context_of(group.choices.front())).last(group.context_tokens);
    const int64_t first = std::ssize(tokens);
    const int64_t shared = group.context_tokens - 1;
    for (int64_t i = 0; i < shared; ++i) add_token(context[i], i);
    for (const size_t choice : group.choices) {
      for (int64_t i = 0; i < shared && choice != group.choices.front(); ++i) spell_out(first + i);
      int input = context.back();
      int64_t position = shared;
      for (const int target : group.question->continuations[choice]) {
        add_target(target, group.first_score + static_cast<int64_t>(choice));
        add_token(std::exchange(input, target), position++);
      }
      ++sequence_;
    }
  }

  /// The head needs a target, if only a masked one.
  void pad_to(int64_t length) {
    if (targets.empty()) add_target(nn::kNoTarget, -1);
    while (std::ssize(tokens) < length) add_token(0, positions.empty() ? 0 : positions.back() + 1);
  }

  Ids tokens, positions, places;    // These have an entry for each token.
  Ids sources, sequences;           // These have one for each token that is spelled out.
  Ids targets, predictors, scores;  // These have one for each target.

 private:
  void add_target(int64_t id, int64_t score) {
    targets.push_back(id);
    predictors.push_back(std::ssize(tokens));
    scores.push_back(score);
  }

  void add_token(int64_t id, int64_t position) {
    places.push_back(std::ssize(sources));
    spell_out(std::ssize(tokens));
    tokens.push_back(id);
    positions.push_back(position);
  }

  void spell_out(int64_t token) {
    sources.push_back(token);
    sequences.push_back(sequence_);
  }

  int64_t sequence_ = 0;
};

/// A row, ready to run.
struct ChoiceBatch {
  /// Pads the row to `length`. Without `shares` it is an ordinary sample, of one group at most.
  ChoiceBatch(const ChoiceRow& row, int64_t length, bool shares, c10::Device device) {
    RowWriter writer;
    for (const ChoiceGroup& group : row) writer.add(group);
    const int64_t longest = writer.positions.empty() ? 0 : std::ranges::max(writer.positions) + 1;
    writer.pad_to(length);
    const auto uploaded = [&](const Ids& ids) { return device::upload(at::tensor(ids), device); };
    batch = {.tokens = uploaded(writer.tokens).unsqueeze(0),
             .targets = uploaded(writer.targets).unsqueeze(0),
             .positions = at::tensor(writer.positions),
             .sample_length = longest,
             .predictors = uploaded(writer.predictors)};
    batch.token_losses = batch.targets.new_zeros({std::ssize(writer.targets)}, at::kFloat);
    score_of_target = std::move(writer.scores);
    if (!shares) return;
    batch.documents = at::tensor(writer.sequences).unsqueeze(0);
    batch.shared_prefixes = {.sources = uploaded(writer.sources),
                             .places = at::tensor(writer.places)};
  }

  /// Adds each token's log-probability to its choice's score, once the batch has run.
  void add_scores(std::vector<double>& scores) const {
    const at::Tensor losses = batch.token_losses.cpu();
    for (size_t i = 0; i < score_of_target.size(); ++i) {
      if (score_of_target[i] >= 0) scores[score_of_target[i]] -= losses.const_data_ptr<float>()[i];
    }
  }

  nn::MicroBatch batch;
  std::vector<int64_t>
      score_of_target;  ///< An entry is negative for a target that scores no choice.
};

data::LogLikelihoods by_question(const data::Task& task, const std::vector<double>& scores) {
  data::LogLikelihoods result;
  auto next = scores.begin();
  for (const data::EncodedQuestion& question : task.questions) {
    const auto& all = question.continuations;
    std::vector<double>& of_question = result.emplace_back();
    // Equal choices must tie, whatever the rounding at their places in a row.
    for (size_t choice = 0; choice < all.size(); ++choice) {
      int64_t first = 0;
      while (all[first] != all[choice] || question.context_of(first) != question.context_of(choice))
        ++first;
      of_question.push_back(next[first]);
    }
    next += std::ssize(all);
  }
  return result;
}

}  // namespace

int64_t trained_context(const models::ModelSpec& model, int64_t seq_len) {
  return std::max(seq_len, model.keys.context_length.value_or(0));
}

data::LogLikelihoods score_choices(const data::Task& task, int64_t longest_input,
                                   ParallelModel& model) {
  const job::StepSpec& spec = model.spec();
  const job::Layout& layout = spec.mesh.layout;
  const int rank = model.world().rank();
  // A model that does not support shared prefixes gets one sequence in a row.
  const bool shares = spec.model.support.shared_prefixes;
  // A row is short, so context-parallel ranks take different rows.
  const parallel::DeviceMesh readers = layout.mesh().slice({"dp_replicate", "dp_shard", "cp"});
  const int64_t tokens_in_row = spec.compute.device == job::DeviceKind::kCuda ? 8192 : 1024;
  const models::ModelSizes& sizes = spec.model.sizes;
  const std::vector<ChoiceGroup> groups =
      choice_groups(task, longest_input, shares,
                    sizes.rope_type == "longrope" ? sizes.rope_original_context : INT64_MAX);
  // A row has one table of angles, so long and short sequences cannot share one.
  std::vector<ChoiceRow> rows;
  for (const bool is_long : {true, false}) {
    std::vector<ChoiceGroup> alike = groups;
    std::erase_if(alike, [&](const ChoiceGroup& group) { return group.is_long != is_long; });
    std::ranges::move(deal_to_rows(std::move(alike), shares ? tokens_in_row : 1, readers.size()),
                      std::back_inserter(rows));
  }
  int64_t choices = 0;
  for (const data::EncodedQuestion& question : task.questions)
    choices += std::ssize(question.continuations);
  std::vector<double> scores(choices);

  const int64_t rows_at_a_time = int64_t{readers.size()} * (layout.pp > 1 ? 4 * layout.pp : 1);
  std::optional<ProgressBar> progress;
  if (rank == 0) progress.emplace("scoring " + printable(task.name), std::ssize(rows), "row");
  for (int64_t first = 0; first < std::ssize(rows); first += rows_at_a_time) {
    const auto group =
        std::span(rows).subspan(first, std::min(rows_at_a_time, std::ssize(rows) - first));
    const int64_t length = kernels::round_up(
        std::max<int64_t>(1, tokens_of(*std::ranges::max_element(group, {}, tokens_of))),
        layout.tp);
    std::vector<ChoiceBatch> local;
    std::vector<nn::MicroBatch> batches;
    for (size_t row = readers.index_of(rank); row < group.size(); row += readers.size())
      batches.push_back(local.emplace_back(group[row], length, shares, model.device()).batch);
    model.forward(batches);
    for (const ChoiceBatch& done : local) {
      if (model.has_losses()) done.add_scores(scores);
    }
    if (progress) progress->show(first + std::ssize(group));
  }
  return by_question(task, model.sum_over_ranks(std::move(scores)));
}

}  // namespace meshtrain::trainer
