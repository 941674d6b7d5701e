#pragma once

#include <driver_types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <c10/util/StringUtil.h>

// The GPUs of the test double. Their memory is the host's, behind addresses that the host cannot
// read, and each stream is a thread. CONTRIBUTING.md lists what is refused, and the variables.
namespace meshtrain::cuda_double {

/// Ends the process with status 70.
[[noreturn]] void fail(const std::string& reason);
/// The variable MESHTRAIN_DOUBLE_`name`.
std::string setting(const char* name, const char* usual = "");
/// Appends a line to the file that the setting LOG names, once.
void note(const std::string& event);

/// This thread's.
int& current_device();

/// A range of device addresses.
void* reserve(size_t bytes);
bool is_device_address(const void* address);
/// Where the host finds that memory.
char* on_host(const void* address);

/// How much of each stream's work is known to lie before some point.
using Clock = std::map<cudaStream_t, uint64_t>;

cudaStream_t make_stream();

struct Work {
  std::string name;
  std::vector<const void*> memory;  ///< what it touches, which must be allocated on its device
  /// If empty, the caller does the work itself, once `submit` has let the stream run dry.
  std::function<void()> run;
  /// NCCL's work waits for other ranks. Any other kernel's first launch waits for all of it.
  bool waits_for_peers = false;
};
void submit(cudaStream_t stream, Work work);

// An event is the clock of its stream at the time.

Clock record(cudaStream_t stream);
/// The same, for an event that the stream's thread marks by calling `on_arrival`.
Clock record(cudaStream_t stream, std::function<void()> on_arrival);
void wait_on_stream(cudaStream_t stream, const Clock& event);
bool has_happened(const Clock& event);
void wait_on_host(const Clock& event);
/// Waits for all that is on a stream. The log has a line for each time.
void synchronize(cudaStream_t stream);
void wait_for_all_streams();

}  // namespace meshtrain::cuda_double
