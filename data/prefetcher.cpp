#include "data/prefetcher.h"

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::data {

Prefetcher::Prefetcher(Read read, int64_t sample_size, int64_t step_samples,
                       std::vector<int64_t> own)
    : read_(std::move(read)),
      sample_size_(sample_size),
      step_samples_(step_samples),
      own_(std::move(own)),
      current_(own_.size() * sample_size),
      next_(current_) {}

void Prefetcher::read_ahead(int64_t first) {
  if (reading_.valid()) reading_.wait();
  next_first_ = first;
  reading_ = std::async(std::launch::async, [this, first] {
    for (int64_t i = 0; i < std::ssize(own_); ++i) {
      read_(first + own_[i], std::span(next_).subspan(i * sample_size_, sample_size_));
    }
  });
}

void Prefetcher::read(int64_t first, int64_t offset, std::span<int64_t> into) {
  if (first != current_first_) {
    if (first != next_first_ || !reading_.valid()) read_ahead(first);
    reading_.get();
    current_.swap(next_);
    current_first_ = first;
    read_ahead(first + step_samples_);
  }
  const auto found = std::ranges::lower_bound(own_, offset);
  if (found == own_.end() || *found != offset) throw Error("sample ", offset, " is another rank's");
  std::copy_n(current_.begin() + ((found - own_.begin()) * sample_size_), sample_size_,
              into.begin());
}

}  // namespace meshtrain::data
