#pragma once

#include <ostream>
#include <string>
#include <vector>

namespace meshtrain::parallel {

using Coordinate = std::vector<int>;

/// Ranks on a grid with named dimensions, the last one running fastest. It is plain arithmetic, and
/// needs no processes. A mesh that was sliced from a larger one remembers that root, and stands for
/// all the parallel slices of it; a rank picks out the one that it lies in.
class DeviceMesh {
 public:
  struct Axis {
    std::string name;
    int size;

    bool operator==(const Axis&) const = default;
  };

  explicit DeviceMesh(std::vector<Axis> axes);

  /// The named dimensions, in the order given.
  [[nodiscard]] DeviceMesh slice(const std::vector<std::string>& names) const;
  /// With the named dimensions merged into one, which takes the place of the first.
  [[nodiscard]] DeviceMesh flatten(const std::vector<std::string>& names, std::string merged) const;
  /// A mesh of one dimension, made of the root's named axes. With none, each rank is alone in it.
  [[nodiscard]] DeviceMesh over_root_axes(const std::vector<std::string>& names,
                                          std::string merged) const;
  /// This mesh's dimensions followed by those of `inner`. Both must be slices of one root.
  [[nodiscard]] DeviceMesh then(const DeviceMesh& inner) const;

  [[nodiscard]] int ndim() const { return static_cast<int>(dims_.size()); }
  [[nodiscard]] const std::string& name(int dim) const { return dims_.at(dim).name; }
  [[nodiscard]] int size(int dim) const;
  [[nodiscard]] int size() const;

  [[nodiscard]] Coordinate coordinate_of(int rank) const;
  /// The place of `rank` in `ranks_with(rank)`.
  [[nodiscard]] int index_of(int rank) const;
  /// The ranks of the slice that holds `rank`, in the order of their coordinates.
  [[nodiscard]] std::vector<int> ranks_with(int rank) const;

  bool operator==(const DeviceMesh&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const DeviceMesh& mesh);

 private:
  struct Dimension {
    std::string name;
    std::vector<int> axes;  ///< of the root, the slowest first

    bool operator==(const Dimension&) const = default;
  };

  [[nodiscard]] DeviceMesh with(std::vector<Dimension> dims) const;
  [[nodiscard]] const Dimension& find(const std::string& name) const;
  [[nodiscard]] int stride(int axis) const;
  [[nodiscard]] int position(int rank, int axis) const;

  std::vector<Axis> root_;
  std::vector<Dimension> dims_;
};

}  // namespace meshtrain::parallel
