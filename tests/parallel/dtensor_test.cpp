#include "parallel/dtensor/dtensor.h"

#include <ATen/ops/zeros.h>

#include "diagnostics/text.h"
#include "parallel/dtensor/state_dict.h"
#include "tests/support/checks.h"
#include "tests/support/ranks.h"

namespace meshtrain::test {
namespace {

using parallel::Box;
using parallel::DeviceMesh;
using parallel::DTensor;
using parallel::DTensorSpec;
using parallel::Partial;
using parallel::Placements;
using parallel::Replicate;
using parallel::Shape;
using parallel::Shard;
using parallel::StridedShard;

/// Any valid placements, with shards that split in any order.
Placements draw_placements(Random& random, const DeviceMesh& mesh, int dims, bool allow_partial) {
  Placements placements(mesh.ndim());
  std::vector<std::vector<int>> splits(dims);
  for (int mesh_dim = mesh.ndim() - 1; mesh_dim >= 0; --mesh_dim) {
    const int kind = random.between(allow_partial ? 0 : 1, 4);
    if (kind == 0) placements[mesh_dim] = Partial{};
    if (kind <= 1) continue;
    const int dim = random.between(0, dims - 1);
    const auto place =
        splits[dim].begin() + random.between(0, static_cast<int>(splits[dim].size()));
    const int factor = std::accumulate(splits[dim].begin(), place, 1, std::multiplies<>());
    splits[dim].insert(place, mesh.size(mesh_dim));
    placements[mesh_dim] = Shard{dim};
    if (factor > 1) placements[mesh_dim] = StridedShard{.dim = dim, .split_factor = factor};
  }
  return placements;
}

Shape draw_shape(Random& random) {
  Shape shape(random.between(1, 3));
  for (int64_t& size : shape) size = random.pick<int64_t>({1, 2, 3, 5, 8, 13, 24});
  return shape;
}

void expect_tiles_once_per_replica(const DTensorSpec& spec) {
  SCOPED_TRACE(concat(spec.mesh(), " [", join(spec.placements()), "] [", join(spec.shape()), "]"));
  std::vector<at::Tensor> counts(spec.replica_count());
  for (at::Tensor& count : counts) count = at::zeros(spec.shape());
  for (int rank = 0; rank < spec.mesh().size(); ++rank) {
    parallel::view_of(counts.at(spec.replica_index(rank)), Box::whole(spec.shape()),
                      spec.box_of(rank))
        .add_(1);
  }
  for (const at::Tensor& count : counts) ASSERT_TRUE(count.eq(1).all().item<bool>());
}

TEST(Spec, BoxesTileTheTensorOncePerReplica) {
  Random random(1);
  const DeviceMesh large({{"ddp", 16}, {"fsdp", 8}, {"tp", 2}});
  expect_tiles_once_per_replica({large, {Replicate{}, StridedShard{0, 2}, Shard{0}}, {131, 7}});
  for (int i = 0; i < 1000; ++i) {
    std::vector<DeviceMesh::Axis> axes(random.between(1, 4));
    for (size_t dim = 0; dim < axes.size(); ++dim)
      axes[dim] = {concat("d", dim), random.between(1, 4)};
    const DeviceMesh mesh = i % 10 == 0 ? large : DeviceMesh(axes);
    const Shape shape = draw_shape(random);
    expect_tiles_once_per_replica(
        {mesh, draw_placements(random, mesh, static_cast<int>(shape.size()), false), shape});
  }
}

TEST(Spec, FsdpSplitsTheTensorParallelPiece) {
  const DeviceMesh mesh({{"dp", 2}, {"tp", 2}});
  const auto first_rows = [&](const Placements& placements, int64_t rows) {
    const DTensorSpec spec(mesh, placements, {rows});
    return Shape{spec.box_of(0).offset[0], spec.box_of(1).offset[0], spec.box_of(2).offset[0],
                 spec.box_of(3).offset[0]};
  };
  EXPECT_EQ(first_rows({StridedShard{0, 2}, Shard{0}}, 8), (Shape{0, 4, 2, 6}));
  EXPECT_EQ(first_rows({StridedShard{0, 2}, Shard{0}}, 5), (Shape{0, 3, 2, 4}));
  EXPECT_EQ(first_rows({Shard{0}, Shard{0}}, 8), (Shape{0, 2, 4, 6}));
  EXPECT_TRUE(fails([&] { first_rows({StridedShard{0, 3}, Shard{0}}, 8); }, {"split factor"}));
  EXPECT_TRUE(fails([&] { first_rows({Shard{1}, Replicate{}}, 8); }, {"no such dimension"}));
}

TEST(DeviceMesh, SlicesAndFlattensByName) {
  const DeviceMesh mesh({{"pp", 2}, {"dp", 3}, {"tp", 2}});
  EXPECT_EQ(mesh.coordinate_of(9), (std::vector{1, 1, 1}));
  EXPECT_EQ(mesh.slice({"dp"}).ranks_with(9), (std::vector{7, 9, 11}));
  EXPECT_EQ(mesh.slice({"tp", "pp"}).ranks_with(9), (std::vector{2, 8, 3, 9}));
  const DeviceMesh flat = mesh.flatten({"pp", "tp"}, "both");
  EXPECT_EQ(concat(flat), "(both=4, dp=3)");
  EXPECT_EQ(flat.slice({"both"}).ranks_with(9), (std::vector{2, 3, 8, 9}));
  EXPECT_EQ(flat.slice({"both"}).index_of(9), 3);
  EXPECT_EQ(mesh.slice({"pp", "dp"}).then(mesh.slice({"tp"})), mesh);
  EXPECT_TRUE(fails([&] { return mesh.slice({"cp"}); }, {"(pp=2, dp=3, tp=2)", "cp"}));
  EXPECT_TRUE(fails([&] { return mesh.then(mesh.slice({"tp"})); }, {"tp twice"}));
}

/// Partial dimensions get terms that differ from rank to rank, in whole numbers that sum exactly.
DTensor scatter(const at::Tensor& full, const DeviceMesh& mesh, const Placements& placements,
                int rank) {
  DTensor tensor = DTensor::distribute(full, mesh, placements, rank);
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    if (!std::holds_alternative<Partial>(placements[dim])) continue;
    tensor.local().add_((2 * mesh.coordinate_of(rank)[dim]) - (mesh.size(dim) - 1));
  }
  return tensor;
}

void expect_redistribution(parallel::World& world, const std::vector<DeviceMesh>& meshes) {
  Random random(2);
  for (int i = 0; i < 150; ++i) {
    const DeviceMesh mesh = random.pick(meshes);
    // Halves, because no sum of terms gives back a zero's sign.
    const at::Tensor full = random.normal(draw_shape(random)).mul(100).round().add(0.5);
    const Placements from = draw_placements(random, mesh, static_cast<int>(full.dim()), true);
    const Placements to = draw_placements(random, mesh, static_cast<int>(full.dim()), true);
    SCOPED_TRACE(concat(mesh, " ", full.sizes(), " from [", join(from), "] to [", join(to), "]"));
    const DTensor source = scatter(full, mesh, from, world.rank());
    ASSERT_TRUE(identical(source.full_tensor(world), full));
    const DTensor target = source.redistribute(world, to);
    ASSERT_TRUE(identical(target.full_tensor(world), full));

    const parallel::StateDict state{{"w", target}};
    parallel::load_full_state_dict(state, {{"w", full.neg()}});
    ASSERT_TRUE(identical(parallel::full_state_dict(world, state).at("w"), full.neg()));
    parallel::load_state_dict(world, state, {{"w", source}});
    ASSERT_TRUE(identical(target.full_tensor(world), full));
  }
}

TEST(DTensor, RedistributesBetweenAllPlacementsOnSixRanks) {
  on_ranks(6, [](parallel::World& world) {
    const DeviceMesh mesh({{"a", 3}, {"b", 2}});
    expect_redistribution(world, {mesh, mesh.slice({"a"}), mesh.flatten({"b", "a"}, "ba")});
  });
}

TEST(DTensor, RedistributesBetweenAllPlacementsOnEightRanks) {
  on_ranks(8, [](parallel::World& world) {
    const DeviceMesh mesh({{"a", 2}, {"b", 2}, {"c", 2}});
    expect_redistribution(world, {mesh, mesh.slice({"c", "a"}), mesh.flatten({"a", "c"}, "ac")});
  });
}

TEST(DTensor, RefusesALocalTensorOfTheWrongSize) {
  const DTensorSpec spec(DeviceMesh({{"dp", 2}}), {Shard{0}}, {5});
  EXPECT_EQ(DTensor::from_local(at::zeros({2}), spec, 1).box().offset, Shape{3});
  EXPECT_TRUE(fails([&] { DTensor::from_local(at::zeros({3}), spec, 1); }, {"owns [2]"}));
}

TEST(Group, RefusesATensorThatIsNotContiguous) {
  on_ranks(2, [](parallel::World& world) {
    const parallel::Group group = world.everyone("test");
    EXPECT_TRUE(fails([&] { group.all_reduce(at::zeros({3, 3}).t())(); }, {"contiguous"}));
  });
}

}  // namespace
}  // namespace meshtrain::test
