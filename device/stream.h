#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <any>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace meshtrain::device {

/// The tensors that a piece of work on a stream reads and writes.
struct Accesses {
  std::vector<at::Tensor> reads;
  std::vector<at::Tensor> writes;
};

/// An in-order queue of device work, such as a CUDA stream. Only events order it against others.
class Stream {
 public:
  using Event = std::any;

  virtual ~Stream() = default;

  /// Returns an event that completes once all the work queued so far has run.
  virtual Event record() = 0;
  /// Makes work queued from now on wait for `event`, without blocking the host.
  virtual void wait(const Event& event) = 0;
  /// Calls `enqueue` with this as the current stream. The work that it launches must touch only the
  /// tensors in `accesses`.
  virtual void run(const Accesses& accesses, c10::function_ref<void()> enqueue) = 0;

  // These three time the stream's work, and none of them blocks the host.

  /// Returns an event that notes the moment at which the work queued so far has run.
  virtual Event record_time() = 0;
  virtual bool has_passed(const Event& time) = 0;
  /// The stream must have passed both.
  virtual double seconds_between(const Event& first_time, const Event& last_time) = 0;
};

/// A device's compute stream, and a factory for its side streams.
struct Streams {
  /// Returns the streams of `device`. On the CPU they do nothing, since work runs as it is queued.
  static Streams of(c10::Device device);

  /// The main stream: it runs everything not sent to a side stream, and allocates and frees all
  /// memory.
  std::shared_ptr<Stream> compute;
  std::function<std::shared_ptr<Stream>(const std::string& name)> make;
  c10::Device device = c10::kCPU;
  /// Whether streams really run concurrently, so that work on a side stream overlaps compute.
  bool concurrent = false;
};

/// Blocks the host until the current stream of `device` has run all that is queued on it.
void synchronize(c10::Device device);

/// A stream for work that overlaps compute, such as collectives. All synchronization between
/// streams goes through this class.
class SideStream {
 public:
  /// Work that the compute stream has not yet waited for. It keeps the work's tensors alive, since
  /// the caching allocator would otherwise reuse their memory on the compute stream at once.
  struct Pending {
    Accesses accesses;
    Stream::Event done;
  };

  SideStream(const Streams& streams, const std::string& name)
      : compute_(streams.compute), own_(streams.make(name)) {}

  /// Queues work on this stream, to run after everything queued on the compute stream so far.
  [[nodiscard]] Pending start(Accesses accesses, c10::function_ref<void()> enqueue) const;
  /// Makes the compute stream wait for `pending`. First it calls `finish`, the host-side part of
  /// completing the work, with this as the current stream.
  void join(Pending pending, c10::function_ref<void()> finish) const;

 private:
  std::shared_ptr<Stream> compute_;
  std::shared_ptr<Stream> own_;
};

}  // namespace meshtrain::device
