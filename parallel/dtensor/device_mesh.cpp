#include "parallel/dtensor/device_mesh.h"

#include <algorithm>
#include <set>

#include "diagnostics/error.h"

namespace meshtrain::parallel {

DeviceMesh::DeviceMesh(std::vector<Axis> axes) : root_(std::move(axes)) {
  for (const Axis& axis : root_) {
    if (axis.size < 1) throw Error("the mesh dimension ", axis.name, " has size ", axis.size);
    if (std::ranges::count(root_, axis.name, &Axis::name) > 1) {
      throw Error("a mesh has two dimensions named ", axis.name);
    }
    dims_.push_back({.name = axis.name, .axes = {ndim()}});
  }
}

DeviceMesh DeviceMesh::with(std::vector<Dimension> dims) const {
  std::set<int> used;
  for (const Dimension& dim : dims) {
    for (const int axis : dim.axes) {
      if (!used.insert(axis).second) throw Error("a mesh cannot use ", root_[axis].name, " twice");
    }
  }
  DeviceMesh result = *this;
  result.dims_ = std::move(dims);
  return result;
}

const DeviceMesh::Dimension& DeviceMesh::find(const std::string& name) const {
  const auto found = std::ranges::find(dims_, name, &Dimension::name);
  if (found == dims_.end()) throw Error("the mesh ", *this, " has no dimension named ", name);
  return *found;
}

DeviceMesh DeviceMesh::slice(const std::vector<std::string>& names) const {
  std::vector<Dimension> dims;
  dims.reserve(names.size());
  for (const std::string& name : names) dims.push_back(find(name));
  return with(dims);
}

DeviceMesh DeviceMesh::flatten(const std::vector<std::string>& names, std::string merged) const {
  Dimension flat{.name = std::move(merged)};
  for (const std::string& name : names) {
    std::ranges::copy(find(name).axes, std::back_inserter(flat.axes));
  }
  std::vector<Dimension> dims;
  for (const Dimension& dim : dims_) {
    if (dim.name == names.at(0)) dims.push_back(flat);
    if (std::ranges::find(names, dim.name) == names.end()) dims.push_back(dim);
  }
  return with(dims);
}

DeviceMesh DeviceMesh::over_root_axes(const std::vector<std::string>& names,
                                      std::string merged) const {
  const DeviceMesh root(root_);
  Dimension flat{.name = std::move(merged)};
  for (const std::string& name : names) flat.axes.push_back(root.find(name).axes.front());
  return with({flat});
}

DeviceMesh DeviceMesh::then(const DeviceMesh& inner) const {
  if (root_ != inner.root_) {
    throw Error("the meshes ", *this, " and ", inner, " come from different roots, ",
                DeviceMesh(root_), " and ", DeviceMesh(inner.root_),
                ". Make one mesh with all dimensions, and take both from it with slice()");
  }
  std::vector<Dimension> dims = dims_;
  std::ranges::copy(inner.dims_, std::back_inserter(dims));
  return with(dims);
}

int DeviceMesh::size(int dim) const {
  int product = 1;
  for (const int axis : dims_.at(dim).axes) product *= root_[axis].size;
  return product;
}

int DeviceMesh::size() const {
  int product = 1;
  for (int dim = 0; dim < ndim(); ++dim) product *= size(dim);
  return product;
}

int DeviceMesh::stride(int axis) const {
  int product = 1;
  for (size_t inner = axis + 1; inner < root_.size(); ++inner) product *= root_[inner].size;
  return product;
}

int DeviceMesh::position(int rank, int axis) const {
  return rank / stride(axis) % root_[axis].size;
}

Coordinate DeviceMesh::coordinate_of(int rank) const {
  if (rank < 0 || rank >= stride(-1)) throw Error("rank ", rank, " is not in ", DeviceMesh(root_));
  Coordinate coordinate;
  for (const Dimension& dim : dims_) {
    int index = 0;
    for (const int axis : dim.axes) index = (index * root_[axis].size) + position(rank, axis);
    coordinate.push_back(index);
  }
  return coordinate;
}

int DeviceMesh::index_of(int rank) const {
  const Coordinate coordinate = coordinate_of(rank);
  int index = 0;
  for (int dim = 0; dim < ndim(); ++dim) index = (index * size(dim)) + coordinate[dim];
  return index;
}

std::vector<int> DeviceMesh::ranks_with(int rank) const {
  std::vector<int> ranks{rank};
  for (const Dimension& dim : dims_) {
    for (const int axis : dim.axes) {
      std::vector<int> expanded;
      for (const int base : ranks) {
        for (int i = 0; i < root_[axis].size; ++i) {
          expanded.push_back(base + ((i - position(rank, axis)) * stride(axis)));
        }
      }
      ranks = std::move(expanded);
    }
  }
  return ranks;
}

std::ostream& operator<<(std::ostream& out, const DeviceMesh& mesh) {
  out << "(";
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    out << (dim == 0 ? "" : ", ") << mesh.name(dim) << "=" << mesh.size(dim);
  }
  return out << ")";
}

}  // namespace meshtrain::parallel
