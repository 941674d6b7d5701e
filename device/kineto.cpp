#include "device/kineto.h"

#include <fcntl.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <cstdlib>

#include "device/stream.h"
#include "io/file.h"

namespace meshtrain::device {
namespace {

namespace profiler = torch::autograd::profiler;

profiler::ProfilerConfig profiler_config() {
  return profiler::ProfilerConfig(profiler::ProfilerState::KINETO, /*report_input_shapes=*/true);
}

std::set<profiler::ActivityType> activities_on(c10::Device device) {
  if (device.is_cuda()) return {profiler::ActivityType::CPU, profiler::ActivityType::CUDA};
  return {profiler::ActivityType::CPU};
}

}  // namespace

KinetoRecording::KinetoRecording(c10::Device device) : device_(device) {
  // Kineto announces each start and stop at its highest level, which is above that of its errors.
  ::setenv("KINETO_LOG_LEVEL", "6", /*overwrite=*/0);
  profiler::prepareProfiler(profiler_config(), activities_on(device_));
}

KinetoRecording::~KinetoRecording() {
  if (phase_ == Phase::kStopped) return;
  try {
    start();  // Only a recording that has started can be stopped.
    profiler::disableProfiler();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody wants this recording
  }
}

void KinetoRecording::start() {
  if (phase_ != Phase::kWarmUp) return;
  profiler::enableProfiler(profiler_config(), activities_on(device_));
  phase_ = Phase::kRecording;
}

void KinetoRecording::save(const std::filesystem::path& file) {
  synchronize(device_);
  phase_ = Phase::kStopped;
  const auto result = profiler::disableProfiler();
  // Kineto copies the path into its JSON without escaping it, so it must not see the folder's name.
  const io::Descriptor folder(::open(file.parent_path().c_str(), O_PATH | O_CLOEXEC));
  result->save(concat("/proc/self/fd/", folder.get(), "/", file.filename().string()));
}

}  // namespace meshtrain::device
