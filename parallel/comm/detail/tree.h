#pragma once

#include <vector>

// The binary tree over a group's ranks, rooted at rank 0, that a Group sends text along.
namespace meshtrain::parallel {

/// Returns the parent of `rank`, which must not be 0.
constexpr int tree_parent(int rank) { return (rank - 1) / 2; }

inline std::vector<int> tree_children(int rank, int size) {
  std::vector<int> children;
  for (const int child : {(2 * rank) + 1, (2 * rank) + 2}) {
    if (child < size) children.push_back(child);
  }
  return children;
}

}  // namespace meshtrain::parallel
