#pragma once

#include <cmath>

#include "io/keys.h"

namespace meshtrain::job {

/// Where a run writes, and how far it goes.
struct RunKeys {
  void declare(io::Keys& keys) {
    keys.bind("job.dump_folder", dump_folder, io::nonempty(),
              "Where the run writes its config, metrics and checkpoints");
    keys.bind("job.description", description, io::any(), "Shown when the run starts");
    keys.bind("job.print_config", print_config, io::any(),
              "Print the resolved config when the run starts");
    keys.bind("training.steps", steps, io::at_least(0), "The step to train up to");
  }

  std::string dump_folder = "./outputs";
  std::string description = "default job";
  bool print_config = false;
  int64_t steps = 10000;
};

/// The terms that are added to the cross-entropy.
struct LossKeys {
  void declare(io::Keys& keys) {
    keys.bind("training.z_loss", z_loss, io::at_least(0),
              "The weight of a loss on the squared log-sum-exp of the logits, which keeps them "
              "from drifting");
    keys.bind("moe.balance_loss", balance_loss, io::at_least(0),
              "The weight of each layer's sequence-wise balance loss; by default the family's");
    keys.bind("moe.bias_update_rate", bias_update_rate, io::at_least(0),
              "How far each step moves the bias that balances the experts without a loss; by "
              "default the family's");
  }

  double z_loss = 0.0;
  std::optional<double> balance_loss;
  std::optional<double> bias_update_rate;
};

/// When a step is skipped, and when skipped steps stop the run.
struct HealthKeys {
  void declare(io::Keys& keys) {
    keys.bind("training.skip_grad_norm_above", skip_grad_norm_above, io::positive_or_infinite(),
              "A step with a larger gradient norm is skipped, as one that is not finite always is");
    keys.bind("training.stop_after_skipped_steps", stop_after_skipped_steps, io::count(),
              "This many skipped steps in a row stop the run");
    keys.bind("training.skip_spike_factor", skip_spike_factor, io::above_one(),
              "A step is skipped if its loss or gradient norm is this many times the median of the "
              "last 50");
  }

  double skip_grad_norm_above = HUGE_VAL;
  int64_t stop_after_skipped_steps = 3;
  double skip_spike_factor = HUGE_VAL;
};

/// Which steps get a trace, or a snapshot of the GPU's memory.
struct ProfilingKeys {
  void declare(io::Keys& keys) {
    keys.bind("profiling.enable_profiling", enable_profiling, io::any(),
              "Write traces that Perfetto opens");
    keys.bind("profiling.save_traces_folder", save_traces_folder, io::nonempty(),
              "Inside job.dump_folder");
    keys.bind("profiling.profile_freq", profile_freq, io::at_least(1),
              "The steps between traces, and between snapshots");
    keys.bind("profiling.profiler_active", profiler_active, io::at_least(1),
              "The steps in a trace, which has at most profile_freq");
    keys.bind("profiling.profiler_warmup", profiler_warmup, io::at_least(0),
              "The steps before those in which the profiler warms up, as far as there is room");
    keys.bind("profiling.enable_memory_snapshot", enable_memory_snapshot, io::any(),
              "On a GPU, write the allocator's history, also on running out of memory");
    keys.bind("profiling.save_memory_snapshot_folder", save_memory_snapshot_folder, io::nonempty(),
              "Inside job.dump_folder");
  }

  bool enable_profiling = false;
  std::string save_traces_folder = "profile_traces";
  int64_t profile_freq = 10;
  int64_t profiler_active = 1;
  int64_t profiler_warmup = 3;
  bool enable_memory_snapshot = false;
  std::string save_memory_snapshot_folder = "memory_snapshot";
};

/// How the ranks reach each other.
struct CommKeys {
  void declare(io::Keys& keys) {
    keys.bind("comm.init_timeout_seconds", init_timeout_seconds, io::count(),
              "How long ranks wait to meet, and for each other in the first step and validation");
    keys.bind("comm.train_timeout_seconds", train_timeout_seconds, io::count(),
              "How long a rank waits for another in any later step");
    keys.bind("comm.shared_memory", shared_memory, io::any(),
              "On the CPU, a group whose ranks are all on one machine copies between their "
              "memories, instead of using Gloo's sockets");
  }

  int64_t init_timeout_seconds = 300;
  int64_t train_timeout_seconds = 100;
  bool shared_memory = true;
};

}  // namespace meshtrain::job
