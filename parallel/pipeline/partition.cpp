#include "parallel/pipeline/partition.h"

#include <limits>

#include "diagnostics/error.h"

namespace meshtrain::parallel {

std::vector<UnitRange> partition_by_cost(const std::vector<int64_t>& costs, int stages) {
  const int units = static_cast<int>(costs.size());
  if (stages < 1 || stages > units) throw Error(units, " units cannot make ", stages, " stages");
  struct Best {
    double squares = std::numeric_limits<double>::infinity();
    int last_begin = 0;
  };
  // best[s][n] is for the first n units in s stages.
  std::vector best(stages + 1, std::vector<Best>(units + 1));
  best[0][0].squares = 0;
  for (int stage = 1; stage <= stages; ++stage) {
    for (int end = stage; end <= units; ++end) {
      double cost = 0;
      for (int begin = end - 1; begin >= stage - 1; --begin) {
        cost += static_cast<double>(costs[begin]);
        const double squares = best[stage - 1][begin].squares + (cost * cost);
        if (squares < best[stage][end].squares) {
          best[stage][end] = {.squares = squares, .last_begin = begin};
        }
      }
    }
  }
  std::vector<UnitRange> ranges(stages);
  for (int stage = stages, end = units; stage > 0; end = ranges[--stage].begin) {
    ranges[stage - 1] = {.begin = best[stage][end].last_begin, .end = end};
  }
  return ranges;
}

}  // namespace meshtrain::parallel
