#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>

namespace meshtrain::device {

/// One recording by LibTorch's profiler, Kineto. It has the operators and spans of the thread that
/// starts it, and all that the GPU runs. A process can have one at a time.
class KinetoRecording {
 public:
  /// Begins the warm-up, in which CUPTI runs and nothing is kept.
  explicit KinetoRecording(c10::Device device);
  KinetoRecording(const KinetoRecording&) = delete;
  KinetoRecording& operator=(const KinetoRecording&) = delete;
  /// Discards what has not been saved.
  ~KinetoRecording();

  /// Ends the warm-up, unless it has ended.
  void start();
  /// Waits for the GPU, stops, and writes Chrome's trace event format. Kineto reports no failure to
  /// write, so the file may be missing or cut short.
  void save(const std::filesystem::path& file);

 private:
  enum class Phase : uint8_t { kWarmUp, kRecording, kStopped };

  c10::Device device_;
  Phase phase_ = Phase::kWarmUp;
};

}  // namespace meshtrain::device
