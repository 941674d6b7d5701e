#include "trainer/step/totals.h"

#include <algorithm>

namespace meshtrain::trainer {

double mean_loss(const std::vector<SetLoss>& sets) {
  int64_t tokens = 0;
  for (const SetLoss& set : sets) tokens += set.tokens;
  double mean = 0;
  for (const SetLoss& set : sets) {
    mean += set.loss *
            (static_cast<double>(set.tokens) / static_cast<double>(std::max<int64_t>(tokens, 1)));
  }
  return mean;
}

}  // namespace meshtrain::trainer
