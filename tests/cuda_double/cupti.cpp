// The calls of CUPTI that LibTorch's profiler makes. Only kernels are recorded, as they are queued,
// each with the operator and the span that launched it.

#include "tests/cuda_double/cupti.h"

#include <cupti_activity.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "tests/cuda_double/device.h"

namespace {

using Record = CUpti_ActivityKernel10;

struct Recording {
  static Recording& get() {
    static auto* const recording = new Recording;
    return *recording;
  }

  /// Kineto flushes only if it has been asked for a buffer, so the first record must ask.
  /// A record of any kind takes the room of a kernel's.
  void add(const auto& record) {
    static_assert(sizeof(record) <= sizeof(Record));
    if (used + sizeof(Record) > room) {
      flush();
      size_t most_records = 0;
      request_buffer(&buffer, &room, &most_records);
    }
    std::memcpy(buffer + used, &record, sizeof(record));
    used += sizeof(Record);
  }

  void flush() {
    if (used > 0) complete_buffer(nullptr, 0, buffer, room, used);
    room = used = 0;
  }

  std::mutex mutex;
  bool is_on = false;
  CUpti_BuffersCallbackRequestFunc request_buffer = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete_buffer = nullptr;
  CUpti_TimestampCallbackFunc clock = nullptr;
  std::set<std::string> names;
  uint8_t* buffer = nullptr;
  size_t room = 0;
  size_t used = 0;
  uint32_t launches = 0;
};

/// The profiler's ids of the operators and of the spans that this thread is in, the innermost last.
auto& open_ids() {
  thread_local std::map<CUpti_ExternalCorrelationKind, std::vector<uint64_t>> ids;
  return ids;
}

CUptiResult switch_recording(CUpti_ActivityKind kind, bool on) {
  const std::scoped_lock lock(Recording::get().mutex);
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) Recording::get().is_on = on;
  return CUPTI_SUCCESS;
}

}  // namespace

void meshtrain::cuda_double::profile_kernel(const std::string& name, bool is_on_side_stream) {
  Recording& recording = Recording::get();
  const std::scoped_lock lock(recording.mutex);
  if (!recording.is_on) return;
  Record record{};
  record.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  record.name = recording.names.insert(name).first->c_str();
  record.streamId = is_on_side_stream ? 8 : 7;
  record.deviceId = current_device();
  record.correlationId = ++recording.launches;
  // Kineto derives a kernel's occupancy from these, and would write a NaN for an empty grid.
  record.gridX = record.gridY = record.gridZ = record.blockX = record.blockY = record.blockZ = 1;
  record.start = recording.clock();
  record.end = record.start + 1000;
  for (const auto& [kind, ids] : open_ids()) {
    if (ids.empty()) continue;
    CUpti_ActivityExternalCorrelation link{};
    link.kind = CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION;
    link.externalKind = kind;
    link.externalId = ids.back();
    link.correlationId = record.correlationId;
    recording.add(link);
  }
  recording.add(record);
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  Recording::get().request_buffer = request;
  Recording::get().complete_buffer = complete;
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  Recording::get().clock = clock;
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId /*call*/, uint8_t /*on*/) {
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId /*call*/, uint8_t /*on*/) {
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return switch_recording(kind, true); }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return switch_recording(kind, false); }

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                   uint64_t id) {
  open_ids()[kind].push_back(id);
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                  uint64_t* /*id*/) {
  std::vector<uint64_t>& ids = open_ids()[kind];
  if (ids.empty()) return CUPTI_ERROR_QUEUE_EMPTY;
  ids.pop_back();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t /*flags*/) {
  Recording& recording = Recording::get();
  const std::scoped_lock lock(recording.mutex);
  recording.flush();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t bytes, CUpti_Activity** record) {
  uint8_t* next =
      *record == nullptr ? buffer : reinterpret_cast<uint8_t*>(*record) + sizeof(Record);
  if (next >= buffer + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext /*context*/, uint32_t /*stream*/,
                                              size_t* dropped) {
  *dropped = 0;
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute /*which*/, size_t* /*bytes*/,
                                      void* /*value*/) {
  return CUPTI_SUCCESS;
}
CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* /*subscriber*/, CUpti_CallbackFunc /*callback*/,
                           void* /*data*/) {
  return CUPTI_SUCCESS;
}
CUptiResult cuptiEnableCallback(uint32_t /*on*/, CUpti_SubscriberHandle /*subscriber*/,
                                CUpti_CallbackDomain /*domain*/, CUpti_CallbackId /*callback*/) {
  return CUPTI_SUCCESS;
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
