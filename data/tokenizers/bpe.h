#pragma once

#include <compare>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace meshtrain::data {

/// The ranked merge table of byte-pair encoding (BPE, Sennrich et al. 2016).
class Merges {
 public:
  /// Working memory for `apply`, which one thread reuses from word to word.
  class Scratch {
    friend Merges;
    struct Link {
      int previous;
      int next;
    };
    struct Candidate {
      auto operator<=>(const Candidate&) const = default;

      int rank;
      int place;
    };
    std::vector<Link> links_;
    std::vector<Candidate> heap_;
  };

  /// Adds a merge of `left` and `right` into `merged`, with lower priority than all earlier ones.
  void add(int left, int right, int merged);
  /// Repeatedly applies the highest-priority merge, leftmost first, until none applies: O(n log n).
  void apply(std::vector<int>& word, Scratch& scratch) const;

 private:
  struct Merge {
    int left;
    int right;
    int merged;
  };

  std::vector<Merge> by_rank_;
  std::unordered_map<uint64_t, int> rank_of_pair_;
};

}  // namespace meshtrain::data
