#pragma once

#include <cstdint>
#include <vector>

#include "parallel/tensor/plan.h"

namespace meshtrain::parallel {

/// A parameter as the optimizer and checkpoints see it.
struct ShardedParameter {
  nn::Parameter* parameter;
  DTensor weight;           ///< float32
  DTensor gradient;         ///< float32; complete after `ShardedModel::finish_gradients`
  at::Tensor compute_copy;  ///< of the local weight; undefined when computing in float32
  bool partial_gradient;    ///< along the tensor-parallel dimension, until it is complete
};

struct DataParallel {
  /// `data_mesh` is (shard) or (replicate, shard).
  DataParallel(World& world, DeviceMesh data_mesh);

  DeviceMesh mesh;
  int rank;
  // Separate groups, so that none of the three queues behind another.
  Group gather;
  Group scatter;
  Group replicas;
};

/// Parameters that are gathered with one collective and reduced with one. Each is split by rows.
/// A rank keeps its rows in flat buffers, padded so that they can be sent as they are. With a shard
/// degree of 1, the model works on those buffers directly.
class ParamGroup {
 public:
  ParamGroup(const std::vector<nn::Parameter*>& parameters, const Layouts& layouts,
             DataParallel parallel, const at::TensorOptions& compute);
  ParamGroup(const ParamGroup&) = delete;
  ParamGroup& operator=(const ParamGroup&) = delete;
  ~ParamGroup() = default;

  [[nodiscard]] const std::vector<ShardedParameter>& parameters() const { return parameters_; }

  // Each of these does only what the state still calls for.
  void start_gather();
  /// Lends the parameters their values.
  void gather();
  void release();
  /// After the weights were written by anything but the optimizer.
  void refresh_compute_copy();

  /// Starts a step. The sharded gradients have no memory until they are opened.
  void clear_gradients();
  /// Lends the parameters their gradients, unless they have them.
  void open_gradients();
  /// Takes the gradients back, and starts to add their sum over the shard group to the shards.
  /// `then_across_replicas` is for the step's last time.
  void start_reduction(bool then_across_replicas);
  /// Ends the sum over the shard group, and starts the one across replicas if it is due.
  void finish_reduction();
  void finish_replica_sum();

 private:
  enum class State : uint8_t { kSharded, kGathering, kUnsharded };
  enum class Copy : uint8_t { kToWhole, kToShards };

  /// A parameter's place in the flat buffers, in elements.
  struct Slot {
    Shape shape;  ///< of the tensor-parallel piece, which is what is gathered
    int64_t numel;
    int64_t whole_offset;
    int64_t padded_shard_numel;
    int64_t shard_offset;
  };

  [[nodiscard]] int degree() const { return parallel_.gather.size(); }
  /// Whether the shards, laid end to end, already are the whole parameters.
  [[nodiscard]] bool shards_line_up() const { return degree() == 1 || slots_.size() == 1; }
  [[nodiscard]] at::Tensor view_in_whole(const at::Tensor& whole, size_t index) const;
  void rearrange(const at::Tensor& whole, const at::Tensor& shards, Copy direction) const;

  DataParallel parallel_;
  std::vector<ShardedParameter> parameters_;
  std::vector<Slot> slots_;
  int64_t whole_numel_ = 0;
  at::Tensor weights_;
  at::Tensor compute_weights_;
  at::Tensor gradients_;

  State state_ = State::kSharded;
  at::Tensor gathered_;
  Wait gathering_;

  at::Tensor open_gradients_;
  bool gradients_hold_a_sum_ = false;
  Wait reducing_;
  Wait summing_replicas_;
};

}  // namespace meshtrain::parallel
