#include "kernels/cpu/gemm_plan.h"

#include <algorithm>

#include "kernels/operands.h"

namespace meshtrain::kernels::cpu {

Span Span::part(int64_t index, int64_t parts, int64_t unit) const {
  const int64_t units = ceil_div(size, unit);
  const int64_t first = units * index / parts * unit;
  return {.begin = begin + first,
          .size = std::min(size, units * (index + 1) / parts * unit) - first};
}

TaskGrid TaskGrid::for_threads(const Extent& rows, const Extent& columns, int64_t threads) {
  const auto tiles = [](const Extent& of) { return ceil_div(of.size, of.tile); };
  const auto fewest = [&](const Extent& of) { return ceil_div(tiles(of), of.longest / of.tile); };
  const auto most = [&](const Extent& of) { return std::min(tiles(of), fewest(of) + threads - 1); };
  TaskGrid best{};
  int64_t soonest = INT64_MAX;
  for (int64_t down = fewest(rows); down <= most(rows); ++down) {
    const int64_t height = ceil_div(tiles(rows), down) * rows.tile;
    for (int64_t across = fewest(columns); across <= most(columns); ++across) {
      const int64_t width = ceil_div(tiles(columns), across) * columns.tile;
      const int64_t each = ((height + rows.packing) * width) + (height * columns.packing);
      const int64_t time = ceil_div(down * across, threads) * each;
      if (time < soonest) best = {.down = down, .across = across};
      soonest = std::min(soonest, time);
      if (down * across >= 8 * threads) break;  // enough to keep all of them busy
    }
  }
  return best;
}

}  // namespace meshtrain::kernels::cpu
