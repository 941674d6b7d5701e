#pragma once

#include <vector>

#include "data/tasks/task.h"
#include "nn/micro_batch.h"

// Lays a task's questions out as rows of tokens, in which a context stands once for all its
// choices.
namespace meshtrain::trainer {

/// Choices of one question that see the same context.
struct ChoiceGroup {
  /// Each choice starts with the context's last token, whose logits score its first.
  [[nodiscard]] int64_t tokens() const;

  const data::EncodedQuestion* question;
  int64_t context_tokens;  ///< how many of the context's last tokens are kept
  std::vector<size_t> choices;
  int64_t first_score;  ///< the question's place in a list of all the task's choices
};
using ChoiceRow = std::vector<ChoiceGroup>;

/// Cuts each context from the left, to `longest_input` with its choice. Without `shares`, each
/// group has one choice.
std::vector<ChoiceGroup> choice_groups(const data::Task& task, int64_t longest_input, bool shares);

/// Deals the groups out evenly to a multiple of `ranks` rows of about `tokens_in_row`.
std::vector<ChoiceRow> deal_to_rows(std::vector<ChoiceGroup> groups, int64_t tokens_in_row,
                                    int64_t ranks);
int64_t tokens_of(const ChoiceRow& row);

/// A row, ready to run.
struct ChoiceBatch {
  /// Pads the row to `length`. Without `shares` it is an ordinary sample, of one group at most.
  ChoiceBatch(const ChoiceRow& row, int64_t length, bool shares, c10::Device device);

  /// After it has run, adds each token's log-probability to its choice's score.
  void add_scores(std::vector<double>& scores) const;

  nn::MicroBatch batch;
  std::vector<int64_t> score_of_target;  ///< negative for none
};

}  // namespace meshtrain::trainer
