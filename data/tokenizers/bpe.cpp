#include "data/tokenizers/bpe.h"

#include <algorithm>
#include <functional>

namespace meshtrain::data {
namespace {

constexpr int kMergedAway = -1;

uint64_t pair_of(int left, int right) {
  return (static_cast<uint64_t>(left) << 32) | static_cast<uint32_t>(right);
}

}  // namespace

void Merges::add(int left, int right, int merged) {
  rank_of_pair_[pair_of(left, right)] = static_cast<int>(by_rank_.size());
  by_rank_.push_back({.left = left, .right = right, .merged = merged});
}

void Merges::apply(std::vector<int>& word, Scratch& scratch) const {
  const auto size = static_cast<int>(word.size());
  std::vector<Scratch::Link>& links = scratch.links_;
  std::vector<Scratch::Candidate>& heap = scratch.heap_;
  const auto propose = [&](int place) {
    if (place < 0 || links[place].next == size) return;
    const auto found = rank_of_pair_.find(pair_of(word[place], word[links[place].next]));
    if (found == rank_of_pair_.end()) return;
    heap.push_back({.rank = found->second, .place = place});
    std::ranges::push_heap(heap, std::greater());
  };
  links.resize(size);
  for (int place = 0; place < size; ++place) {
    links[place] = {.previous = place - 1, .next = place + 1};
    propose(place);
  }
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const auto [rank, place] = heap.back();
    heap.pop_back();
    const Merge& merge = by_rank_[rank];
    const int next = links[place].next;
    // The candidate is stale if an earlier merge consumed either of its tokens.
    if (word[place] != merge.left || next == size || word[next] != merge.right) continue;
    word[place] = merge.merged;
    word[next] = kMergedAway;
    links[place].next = links[next].next;
    if (links[place].next < size) links[links[place].next].previous = place;
    propose(links[place].previous);
    propose(place);
  }
  std::erase(word, kMergedAway);
}

}  // namespace meshtrain::data
