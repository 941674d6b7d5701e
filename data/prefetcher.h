#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <span>
#include <vector>

namespace meshtrain::data {

/// Reads this rank's samples for the next step on a background thread, while the current step runs.
class Prefetcher {
 public:
  using Read = std::function<void(int64_t position, std::span<int64_t>)>;

  /// A step's global batch has `step_samples` samples. This rank reads those at the offsets `own`,
  /// which must be sorted.
  Prefetcher(Read read, int64_t sample_size, int64_t step_samples, std::vector<int64_t> own);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher() = default;

  /// Copies the sample at `offset` in the step that starts at position `first`. An exception from
  /// `Read` is rethrown in the step that needs the data, not in the one that prefetched it.
  void read(int64_t first, int64_t offset, std::span<int64_t> into);

 private:
  void read_ahead(int64_t first);

  Read read_;
  int64_t sample_size_;
  int64_t step_samples_;
  std::vector<int64_t> own_;
  int64_t current_first_ = -1;
  int64_t next_first_ = -1;
  std::vector<int64_t> current_;
  std::vector<int64_t> next_;
  std::future<void> reading_;  // last, so that it is joined before the buffers are destroyed
};

}  // namespace meshtrain::data
