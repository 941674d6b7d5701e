#include "trainer/profiler.h"

#include <c10/util/ScopeExit.h>

#include "device/gpu.h"
#include "trainer/trace_file.h"

namespace meshtrain::trainer {
namespace {

/// Rank 0 holds the joined trace in memory, and so does the browser that shows it.
constexpr int64_t kMostTraceBytes = int64_t{256} << 20;

/// Viewers drop negative times, so the origin lies well before the clock of any rank.
std::chrono::nanoseconds agree_on_origin(const parallel::Group& world_group) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::chrono::nanoseconds origin =
      std::chrono::floor<std::chrono::hours>(now) - std::chrono::hours(1);
  return std::chrono::nanoseconds(std::stoll(world_group.broadcast(concat(origin.count()))));
}

}  // namespace

Profiler::Profiler(job::ProfilingKeys keys, io::Path dump_folder, c10::Device device,
                   parallel::Group world_group, Log log)
    : keys_(std::move(keys)),
      dump_folder_(std::move(dump_folder)),
      device_(device),
      world_group_(std::move(world_group)),
      log_(std::move(log)) {
  if (keys_.enable_profiling) origin_ = agree_on_origin(world_group_);
  if (takes_snapshots()) {
    device::record_gpu_memory_history();
  } else if (keys_.enable_memory_snapshot) {
    log_.warn("profiling.enable_memory_snapshot writes nothing on a CPU, since only a GPU's ",
              "allocator keeps a history. metrics.jsonl has the memory that the run takes");
  }
}

void Profiler::start_if_due(int64_t step) {
  // A recording outlives its last step only if training.skip_batches has left that step out.
  if (step > due_step_) recording_.reset();
  const int64_t steps_to_go =
      (keys_.profile_freq - (step % keys_.profile_freq)) % keys_.profile_freq;
  step_ = step;
  due_step_ = step + steps_to_go;
  if (!keys_.enable_profiling || steps_to_go - keys_.profiler_active >= keys_.profiler_warmup)
    return;
  if (!recording_) recording_.emplace(device_);
  if (steps_to_go >= keys_.profiler_active) return;
  recording_->start();
  // PyTorch's tools know a step by this name.
  step_span_ = device::Span("step", "ProfilerStep#", step);
}

void Profiler::write_if_due(int64_t step, FileFailures& failures) {
  step_span_ = {};
  if (step != due_step_) return;
  if (keys_.enable_profiling) write_traces(failures);
  if (takes_snapshots()) failures.attempt([&] { write_snapshot(concat("step-", step)); });
}

void Profiler::write_traces(FileFailures& failures) {
  const io::Path folder = dump_folder_ / keys_.save_traces_folder;
  std::string own;
  failures.attempt([&] { own = finish_recording(folder); });
  recording_.reset();
  const std::vector<std::string> parts = world_group_.collect(own);
  if (world_group_.rank() != 0) return;
  const io::Path file = folder / concat("step-", step_, ".json");
  failures.attempt([&] {
    io::with_retries([&] { write_trace(file, parts, origin_); });
    log_.info("traced ", file.string());
  });
}

std::string Profiler::finish_recording(const io::Path& folder) {
  const int rank = world_group_.rank();
  // Kineto can only write to a file. No other rank reads it, so the folder need not be shared.
  const io::Path scratch = folder / concat(".rank-", rank, ".json");
  const auto remove_scratch = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove(scratch, ignored);
  });
  io::make_folder(folder);
  if (recording_) recording_->save(scratch);
  TracePart part;
  try {
    part = trace_part(
        io::read_file(scratch),
        {.rank = rank, .origin = origin_, .most_bytes = kMostTraceBytes / world_group_.size()});
  } catch (const std::exception& error) {
    throw Error("LibTorch's profiler could not write ", scratch.string(), ": ", error.what());
  }
  if (device_.is_cuda() && !part.has_gpu_kernels) {
    log_.warn("the trace has none of the GPU's kernels. Another profiler may be holding CUPTI. ",
              "Set KINETO_LOG_LEVEL=2 to see its errors");
  }
  if (part.is_outline) {
    const io::Path whole = folder / concat("step-", step_) / concat("rank-", rank, ".json");
    io::make_folder(whole.parent_path());
    std::filesystem::rename(scratch, whole);
    log_.info("the operators and kernels of all ranks are too many for one file. See ",
              whole.string());
  }
  return std::move(part.events);
}

void Profiler::write_snapshot(const std::string& name) const {
  const io::Path folder = dump_folder_ / keys_.save_memory_snapshot_folder / name;
  io::make_folder(folder);
  io::replace_file(folder / concat("rank-", world_group_.rank(), ".pickle"),
                   device::gpu_memory_snapshot());
  log_.info("wrote a snapshot of the GPU's memory to ", folder.string());
}

void Profiler::note_failure(const std::exception& error) const {
  if (!takes_snapshots() || dynamic_cast<const c10::OutOfMemoryError*>(&error) == nullptr) return;
  try {
    write_snapshot(concat("step-", step_, "-out-of-memory"));
  } catch (const std::exception& second) {
    // The run must end with its first error.
    log_.warn("no snapshot of the GPU's memory was written: ", second.what());
  }
}

}  // namespace meshtrain::trainer
