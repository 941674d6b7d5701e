#include "parallel/dtensor/dtensor.h"

#include "diagnostics/error.h"

namespace meshtrain::parallel {
namespace {

bool is_partial(const Placement& placement) { return std::holds_alternative<Partial>(placement); }

at::Tensor copy_of(const at::Tensor& tensor) { return tensor.clone(at::MemoryFormat::Contiguous); }

/// Whether two ranks hold parts of the same replica, and of the same term of a sum.
bool in_same_copy(const DTensorSpec& spec, int rank, int other) {
  const Coordinate own = spec.mesh().coordinate_of(rank);
  const Coordinate others = spec.mesh().coordinate_of(other);
  for (int dim = 0; dim < spec.mesh().ndim(); ++dim) {
    if (!spec.is_sharded_along(dim) && own[dim] != others[dim]) return false;
  }
  return true;
}

/// Returns whether `rank` keeps its value. Converting to Partial keeps it on the first rank of that
/// mesh dimension and zeroes the others.
bool keeps_value(const Placements& from, const DTensorSpec& to, int rank) {
  const Coordinate coordinate = to.mesh().coordinate_of(rank);
  for (size_t dim = 0; dim < from.size(); ++dim) {
    if (is_partial(to.placements()[dim]) && !is_partial(from[dim]) && coordinate[dim] != 0) {
      return false;
    }
  }
  return true;
}

/// Each rank fetches exactly the parts of its new box from the ranks that hold them.
at::Tensor move_boxes(World& world, const DTensor& source, const DTensorSpec& target) {
  const Box held = source.box();
  const Box wanted = target.box_of(source.rank());
  at::Tensor result = source.local().new_empty(wanted.size);
  const std::vector<int> ranks = target.mesh().ranks_with(source.rank());
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<at::Tensor> destinations;
  for (int peer = 0; peer < std::ssize(ranks); ++peer) {
    if (!in_same_copy(source.spec(), source.rank(), ranks[peer])) continue;
    const Box outgoing = held.intersection(target.box_of(ranks[peer]));
    const Box incoming = wanted.intersection(source.spec().box_of(ranks[peer]));
    if (ranks[peer] == source.rank()) {
      view_of(result, wanted, incoming).copy_(view_of(source.local(), held, outgoing));
      continue;
    }
    sends.push_back({.tensor = view_of(source.local(), held, outgoing).contiguous(), .peer = peer});
    receives.push_back({.tensor = result.new_empty(incoming.size), .peer = peer});
    destinations.push_back(view_of(result, wanted, incoming));
  }
  group_of(world, target.mesh(), "dtensor").exchange(sends, receives)();
  for (size_t i = 0; i < receives.size(); ++i) destinations[i].copy_(receives[i].tensor);
  return result;
}

}  // namespace

Group group_of(World& world, const DeviceMesh& mesh, const std::string& purpose) {
  return world.group(mesh.ranks_with(world.rank()), purpose);
}

at::Tensor view_of(const at::Tensor& tensor, const Box& held, const Box& wanted) {
  if (wanted.numel() == 0) return tensor.new_empty(wanted.size);
  at::Tensor view = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    view = view.narrow(dim, wanted.offset[dim] - held.offset[dim], wanted.size[dim]);
  }
  return view;
}

DTensor DTensor::from_local(at::Tensor local, DTensorSpec spec, int rank) {
  if (const Shape expected = spec.box_of(rank).size; local.sizes() != expected) {
    throw Error("rank ", rank, " owns [", join(expected), "] of a [", join(spec.shape()),
                "] tensor placed as [", join(spec.placements()), "], but was given ",
                local.sizes());
  }
  return {std::move(local), std::move(spec), rank};
}

DTensor DTensor::distribute(const at::Tensor& full, const DeviceMesh& mesh, Placements placements,
                            int rank) {
  DTensorSpec spec(mesh, std::move(placements), full.sizes().vec());
  at::Tensor local = copy_of(view_of(full, Box::whole(spec.shape()), spec.box_of(rank)));
  if (!keeps_value(Placements(mesh.ndim(), Replicate{}), spec, rank)) local.zero_();
  return {std::move(local), std::move(spec), rank};
}

DTensor DTensor::with_local(at::Tensor local) const {
  return from_local(std::move(local), spec_, rank_);
}

DTensor DTensor::redistribute(World& world, Placements placements) const {
  const DeviceMesh& mesh = spec_.mesh();
  DTensorSpec target(mesh, std::move(placements), spec_.shape());
  std::vector<std::string> to_sum;
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    if (is_partial(spec_.placements()[dim]) && !is_partial(target.placements()[dim])) {
      to_sum.push_back(mesh.name(dim));
    }
  }
  const DTensor summed = to_sum.empty() ? *this : with_local(copy_of(local_));
  if (!to_sum.empty()) group_of(world, mesh.slice(to_sum), "dtensor").all_reduce(summed.local_)();
  at::Tensor local = move_boxes(world, summed, target);
  if (!keeps_value(spec_.placements(), target, rank_)) local.zero_();
  return {std::move(local), std::move(target), rank_};
}

at::Tensor DTensor::full_tensor(World& world) const {
  return redistribute(world, Placements(spec_.mesh().ndim(), Replicate{})).local();
}

}  // namespace meshtrain::parallel
