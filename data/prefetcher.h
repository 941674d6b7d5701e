#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <span>
#include <vector>

namespace meshtrain::data {

/// Reads a rank's samples of the next step on another thread, while this step runs.
class Prefetcher {
 public:
  using Read = std::function<void(int64_t position, std::span<int64_t>)>;

  /// A step takes `step_samples`, of which this rank has those at the sorted offsets `own`.
  Prefetcher(Read read, int64_t sample_size, int64_t step_samples, std::vector<int64_t> own);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher() = default;

  /// A sample of the step that starts at the position `first`. An error of `Read` comes out in the
  /// step that it belongs to.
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
  std::future<void> reading_;  // last, so that it is waited for first
};

}  // namespace meshtrain::data
