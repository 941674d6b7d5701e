#pragma once

#include <chrono>
#include <exception>
#include <optional>
#include <string>

#include "device/kineto.h"
#include "device/span.h"
#include "diagnostics/log.h"
#include "io/file.h"
#include "job/run_keys.h"
#include "parallel/comm/group.h"
#include "trainer/agreement.h"

namespace meshtrain::trainer {

/// Writes what `[profiling]` asks for at every `profile_freq` steps: one trace of all ranks, and
/// each rank's snapshot of its GPU's memory.
class Profiler {
 public:
  /// All ranks call it together.
  Profiler(job::ProfilingKeys keys, io::Path dump_folder, c10::Device device,
           parallel::Group world_group, Log log);

  void start_if_due(int64_t step);
  /// All ranks call it together.
  void write_if_due(int64_t step, FileFailures& failures);
  /// Writes a last snapshot if the error that ends the run is a GPU's lack of memory.
  void note_failure(const std::exception& error) const;

 private:
  [[nodiscard]] bool takes_snapshots() const {
    return keys_.enable_memory_snapshot && device_.is_cuda();
  }
  void write_traces(FileFailures& failures);
  /// Stops the recording, and returns this rank's events for the joined file.
  [[nodiscard]] std::string finish_recording(const io::Path& folder);
  void write_snapshot(const std::string& name) const;

  job::ProfilingKeys keys_;
  io::Path dump_folder_;
  c10::Device device_;
  parallel::Group world_group_;
  Log log_;
  std::chrono::nanoseconds origin_{};  ///< The time since 1970 at which all ranks' traces have 0.
  int64_t step_ = 0;
  int64_t due_step_ = 0;  ///< The next multiple of `profile_freq`, from `step_` on.
  std::optional<device::KinetoRecording> recording_;
  device::Span step_span_;  ///< It is last, so that it ends before the recording does.
};

}  // namespace meshtrain::trainer
