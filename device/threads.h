#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <span>

namespace meshtrain::device {

/// Starts OpenMP so that it shares cores fairly, and leaves nothing in shared memory however the
/// process ends. The first of these holds only if no parallel work came before.
void start_thread_runtime();
/// For LibTorch, oneDNN and our kernels alike.
void set_thread_count(int threads);
int thread_count();
/// Keeps those threads, and any that this one starts from here on, on these cores.
void pin_threads(std::span<const int> cores);
/// Inside `parallel_for`: which thread this is, below `thread_count()`.
int thread_index();

/// Calls `body(begin, end)` on consecutive ranges of `grain` items that cover [0, count). Threads
/// take them in order as they fall idle. The ranges do not depend on the number of threads, so
/// neither does a sum that is kept per range. Denormals, which are slow, count as zero in `body`.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

}  // namespace meshtrain::device
