#include "device/stream.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>

namespace meshtrain::device {
namespace {

class HostStream final : public Stream {
 public:
  Event record() override { return {}; }
  void wait(const Event& /*event*/) override {}
  void run(const Accesses& /*accesses*/, c10::function_ref<void()> enqueue) override { enqueue(); }

  Event record_time() override { return std::chrono::steady_clock::now(); }
  bool has_passed(const Event& /*time*/) override { return true; }
  double seconds_between(const Event& first_time, const Event& last_time) override {
    using Time = std::chrono::steady_clock::time_point;
    const auto length = std::any_cast<Time>(last_time) - std::any_cast<Time>(first_time);
    return std::chrono::duration<double>(length).count();
  }
};

class GpuStream final : public Stream {
 public:
  explicit GpuStream(c10::Stream stream) : stream_(stream) {}

  Event record() override { return record_with(c10::EventFlag::PYTORCH_DEFAULT); }
  void wait(const Event& event) override { gpu_event(event).block(stream_); }
  void run(const Accesses& /*accesses*/, c10::function_ref<void()> enqueue) override {
    const c10::StreamGuard guard(stream_);
    enqueue();
  }

  // Of the two flags, only this one enables timing.
  Event record_time() override { return record_with(c10::EventFlag::BACKEND_DEFAULT); }
  bool has_passed(const Event& time) override { return gpu_event(time).query(); }
  double seconds_between(const Event& first_time, const Event& last_time) override {
    return gpu_event(first_time).elapsedTime(gpu_event(last_time)) / 1000;
  }

 private:
  static const c10::Event& gpu_event(const Event& event) {
    return *std::any_cast<const std::shared_ptr<c10::Event>&>(event);
  }
  [[nodiscard]] Event record_with(c10::EventFlag flag) const {
    auto event = std::make_shared<c10::Event>(stream_.device_type(), flag);
    event->record(stream_);
    return event;
  }

  c10::Stream stream_;
};

}  // namespace

Streams Streams::of(c10::Device device) {
  if (!device.is_cuda()) {
    const auto host = std::make_shared<HostStream>();
    return {.compute = host, .make = [host](const std::string&) { return host; }};
  }
  // Communication kernels need priority over GEMMs queued for the same SMs, or they do not overlap.
  constexpr int kHighPriority = -1;
  const auto make = [device](const std::string&) {
    return std::make_shared<GpuStream>(
        c10::impl::VirtualGuardImpl(device.type()).getNewStream(device, kHighPriority));
  };
  return {.compute = std::make_shared<GpuStream>(
              c10::impl::VirtualGuardImpl(device.type()).getStream(device)),
          .make = make,
          .device = device,
          .concurrent = true};
}

void synchronize(c10::Device device) {
  if (device.is_cuda()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

SideStream::Pending SideStream::start(Accesses accesses, c10::function_ref<void()> enqueue) const {
  own_->wait(compute_->record());
  own_->run(accesses, enqueue);
  return {.accesses = std::move(accesses), .done = own_->record()};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): its tensors are let go on return
void SideStream::join(Pending pending, c10::function_ref<void()> finish) const {
  own_->run({}, finish);
  compute_->wait(pending.done);
}

}  // namespace meshtrain::device
