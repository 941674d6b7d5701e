#pragma once

#include <compare>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace meshtrain::data {

/// Byte-pair encoding's table: which two tokens make a third, and how early.
class Merges {
 public:
  /// Memory that one thread reuses from word to word.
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

  /// Each ranks after those added before it.
  void add(int left, int right, int merged);
  /// Applies the best-ranked merge, leftmost first, until none is left. It takes n log n steps.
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
