#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <any>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace meshtrain::device {

struct Accesses {
  std::vector<at::Tensor> reads;
  std::vector<at::Tensor> writes;
};

/// A queue of work that runs in order, and in no order with other streams but through events.
class Stream {
 public:
  using Event = std::any;

  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// Stands for all that has been queued so far.
  virtual Event record() = 0;
  /// What is queued from here on runs after the event. The host does not wait.
  virtual void wait(const Event& event) = 0;
  /// What `enqueue` starts goes onto this stream, and touches no tensors but those.
  virtual void run(const Accesses& accesses, c10::function_ref<void()> enqueue) = 0;
};

struct Streams {
  /// On the CPU, where work is done as it is queued, they have nothing to order.
  static Streams of(c10::Device device);

  /// Where all else runs, and where all memory is allocated and freed.
  std::shared_ptr<Stream> compute;
  std::function<std::shared_ptr<Stream>(const std::string& name)> make;
  c10::Device device = c10::kCPU;
  /// Whether they run side by side, so that work moved off the compute stream is hidden.
  bool concurrent = false;
};

/// A stream beside the compute stream. All ordering between streams is made here.
class SideStream {
 public:
  /// Work that the compute stream has yet to wait for. It keeps the tensors alive: the allocator
  /// would hand freed memory to the compute stream at once.
  struct Pending {
    Accesses accesses;
    Stream::Event done;
  };

  SideStream(const Streams& streams, const std::string& name)
      : compute_(streams.compute), own_(streams.make(name)) {}

  /// The work comes after all that the compute stream has been given so far.
  [[nodiscard]] Pending start(Accesses accesses, c10::function_ref<void()> enqueue) const;
  /// `finish` is the host's part of the work, if it has one.
  void join(Pending pending, c10::function_ref<void()> finish) const;

 private:
  std::shared_ptr<Stream> compute_;
  std::shared_ptr<Stream> own_;
};

}  // namespace meshtrain::device
