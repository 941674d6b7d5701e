// The calls of CUDA's runtime and driver that LibTorch makes on our behalf. Any other reaches the
// real runtime, and fails there for want of a driver.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <memory>
#include <mutex>

#include "tests/cuda_double/device.h"

using namespace meshtrain::cuda_double;

/// What a cudaEvent_t points to. NCCL's watchdog reads it from a thread of its own.
struct CUevent_st {  // NOLINT(readability-identifier-naming)
  Clock get() {
    const std::scoped_lock lock(mutex);
    return clock;
  }

  std::mutex mutex;
  Clock clock;
  /// When the stream got to the event. It is null if timing is disabled.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

namespace {

constexpr size_t kMemoryBytes = size_t{8} << 30;

int device_count() { return std::stoi(setting("GPUS", "4")); }

/// Stores a call's result, and succeeds.
template <class Status = cudaError_t, class Result>
Status give(Result* place, const auto& value) {
  *place = static_cast<Result>(value);
  return {};
}

std::atomic<size_t>& bytes_in_use() {
  static std::atomic<size_t> bytes = std::stoull(setting("TAKEN_MIB", "0")) << 20;
  return bytes;
}

// The driver's virtual memory, for the allocator's expandable segments.

CUresult reserve_addresses(CUdeviceptr* address, size_t bytes) {
  note("expandable segments");
  return give<CUresult>(address, reinterpret_cast<uintptr_t>(reserve(bytes)));
}

CUresult map_memory(void* /*address*/, size_t bytes) {
  bytes_in_use() += bytes;
  return CUDA_SUCCESS;
}

CUresult unmap_memory(void* address, size_t bytes) {
  bytes_in_use() -= bytes;
  ::madvise(on_host(address), bytes, MADV_DONTNEED);
  return CUDA_SUCCESS;
}

void* driver_function(const std::string& name) {
  const auto untyped = [](auto* function) { return reinterpret_cast<void*>(function); };
  if (name == "cuMemAddressReserve") return untyped(reserve_addresses);
  if (name == "cuMemMap") return untyped(map_memory);
  if (name == "cuMemUnmap") return untyped(unmap_memory);
  if (name == "cuDeviceGetAttribute")
    return untyped(+[](int* value) { return give<CUresult>(value, 0); });
  for (const char* idle : {"cuMemCreate", "cuMemSetAccess", "cuMemRelease", "cuMemAddressFree",
                           "cuDeviceGet", "cuLogsRegisterCallback", "cuLogsUnregisterCallback"}) {
    if (name == idle) return untyped(+[] { return CUDA_SUCCESS; });
  }
  return untyped(+[] { fail("it lacks a function of the driver that was called"); });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* active) {
  return give<CUresult>(active, device == current_device());
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  return give(function, driver_function(name));
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) { return give(count, device_count()); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device()); }
cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < device_count() ? give(&current_device(), device)
                                                : cudaErrorInvalidDevice;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "test double of an H100", .totalGlobalMem = kMemoryBytes, .major = 9};
  properties->uuid.bytes[0] = static_cast<char>(device);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* text, int /*length*/, int /*device*/) {
  return give(text, 0);
}
cudaError_t cudaDeviceSynchronize() {
  wait_for_all_streams();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) { return give(address, reserve(bytes)); }
cudaError_t cudaFree(void* /*address*/) { return cudaDeviceSynchronize(); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kMemoryBytes;
  return give(free, kMemoryBytes - bytes_in_use());
}
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return give(address, std::aligned_alloc(256, (bytes + 255) / 256 * 256));
}
cudaError_t cudaFreeHost(void* address) {
  std::free(address);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind != cudaMemcpyDeviceToHost)
    fail("it copies only to the host; ATen's copy_ does the rest");
  submit(stream, {.name = "cudaMemcpyAsync", .memory = {from}});
  std::memcpy(to, on_host(from), bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -1);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  return give(stream, make_stream());
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  synchronize(stream);
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  wait_on_stream(stream, event->get());
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st;
  if ((flags & cudaEventDisableTiming) == 0)
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(event->mutex);
  if (!event->time) return give(&event->clock, record(stream));
  const auto note_time = [time = event->time] { *time = std::chrono::steady_clock::now(); };
  return give(&event->clock, record(stream, note_time));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return has_happened(event->get()) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t last) {
  if (!first->time || !last->time) return cudaErrorInvalidResourceHandle;
  if (!has_happened(first->get()) || !has_happened(last->get())) return cudaErrorNotReady;
  return give(milliseconds,
              std::chrono::duration<double, std::milli>(*last->time - *first->time).count());
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  wait_on_host(event->get());
  return cudaSuccess;
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
