#pragma once

#include <string>

#include "job/config.h"
#include "parallel/dtensor/state_dict.h"
#include "tests/support/checks.h"
#include "trainer/micro_batches.h"
#include "trainer/optimizer.h"

namespace meshtrain::test {

/// The flag for models that normalise a branch's output, as a Gated DeltaNet and a norm after a
/// sublayer do. Such a row can come near 0, where the usual epsilon magnifies float32's rounding a
/// thousandfold.
constexpr const char* kEpsilonForSmallRows = " --model.norm_eps=3e-3 ";

/// A small config on `layout`. `flags` are overrides, separated by spaces.
job::Config small_config(const std::string& layout, const std::string& flags = "",
                         const job::Registry& added = {});
/// The step that the same config resolves to.
job::StepSpec small_step(const std::string& layout, const std::string& flags = "",
                         const job::Registry& added = {});

/// The view of `whole` on the box that `like` holds.
at::Tensor own_part(const at::Tensor& whole, const parallel::DTensor& like);
parallel::FullStateDict initial_weights_of_one_rank(const job::StepSpec& spec);

/// A step's random samples, as [batch, seq + 1].
at::Tensor random_samples(const job::StepSpec& spec, uint64_t seed);
data::ReadSample reader_of(const at::Tensor& samples);
/// The rank's part of a step's samples.
data::Batch batch_of(const trainer::ParallelModel& model, const at::Tensor& samples);
/// A statistic of the step, or NaN if it has none of that name.
double value_of(const report::Stats& stats, const std::string& name);

/// Weights that are far from the initial ones, where norms of one and tiny projections hide faults.
parallel::FullStateDict random_weights(const nn::Model& model, uint64_t seed);
/// The whole model on every rank, across pipeline stages too.
parallel::FullStateDict whole_weights(const trainer::ParallelModel& model, parallel::World& world);

/// Each gradient, divided by the step's tokens, is this rank's part of the expected one.
void expect_gradients(const parallel::ShardedModel& sharded,
                      const parallel::FullStateDict& expected, int64_t tokens,
                      double tolerance = 2e-5);

using ChangeWeights = std::function<void(parallel::FullStateDict&)>;

/// The initial weights are one rank's, bit for bit. Over two clipped steps, the loss, the norm,
/// each gradient and each update are the plain model's, and replicas stay identical. `change` edits
/// the random weights that the steps start from.
void expect_parity(const job::StepSpec& spec, parallel::World& world,
                   const ChangeWeights& change = {});

}  // namespace meshtrain::test
