#include "tests/cuda_double/device.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <sys/mman.h>

#include <condition_variable>
#include <deque>
#include <fstream>
#include <iostream>
#include <set>
#include <thread>

#include "tests/cuda_double/cupti.h"

/// What a cudaStream_t points to.
struct CUstream_st {  // NOLINT(readability-identifier-naming)
  int device = 0;
  meshtrain::cuda_double::Clock clock;  ///< with its own count of what was queued
  uint64_t done = 0;
  std::deque<std::function<void()>> queue;
  std::condition_variable has_work;
  bool has_thread = false;
};

namespace meshtrain::cuda_double {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 40;

/// What LibTorch's allocator has handed out.
struct Block {
  size_t bytes;
  int device;
  cudaStream_t home;  ///< the stream that gets it again once it is freed
  Clock uses;
};

struct State {
  // Never destroyed, since its threads run until the process ends.
  static State& get() {
    static auto* const state = new State;
    return *state;
  }
  State() { ::mprotect(addresses + kAddressSpace, kAddressSpace, PROT_READ | PROT_WRITE); }

  char* addresses = static_cast<char*>(::mmap(nullptr, 2 * kAddressSpace, PROT_NONE,
                                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t reserved = 0;
  std::mutex mutex;
  std::condition_variable progress;
  std::deque<CUstream_st> streams;
  std::map<int, cudaStream_t> default_streams;
  std::map<uintptr_t, Block> blocks;
  std::set<std::string> loaded_kernels;
  Clock waiting_for_peers;
};

/// What this thread has waited for.
Clock& host_clock() {
  thread_local Clock clock;
  return clock;
}

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, count] : other) into[stream] = std::max(into[stream], count);
}

// These need the lock.

bool is_done(const Clock& event) {
  return std::ranges::all_of(event, [](const auto& one) { return one.first->done >= one.second; });
}

cudaStream_t resolve(State& state, cudaStream_t stream, int device = current_device()) {
  if (stream != nullptr) return stream;
  cudaStream_t& usual = state.default_streams[device];
  if (usual == nullptr) (usual = &state.streams.emplace_back())->device = device;
  return usual;
}

[[noreturn]] void serve(cudaStream_t stream) {
  State& state = State::get();
  std::unique_lock lock(state.mutex);
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    const std::function<void()> run = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    run();
    lock.lock();
    ++stream->done;
    state.progress.notify_all();
  }
}

void enqueue(cudaStream_t stream, std::function<void()> run) {
  merge(stream->clock, host_clock());
  ++stream->clock[stream];
  stream->queue.push_back(std::move(run));
  stream->has_work.notify_one();
  if (!std::exchange(stream->has_thread, true)) std::thread(serve, stream).detach();
}

Block& block_at(State& state, const void* memory, const std::string& user) {
  if (!is_device_address(memory)) fail(c10::str(user, " was given host memory"));
  const auto address = reinterpret_cast<uintptr_t>(memory);
  auto found = state.blocks.upper_bound(address);
  if (found != state.blocks.begin()) {
    --found;
    if (address < found->first + found->second.bytes) return found->second;
  }
  fail(c10::str(user, " was given memory that has been freed"));
}

/// The allocator hands a freed block to its home stream at once. That is safe only if all other
/// streams' uses are ordered before what that stream does next, however fast they happened to run.
void track(const auto& trace) {
  using Trace = std::remove_cvref_t<decltype(trace)>;
  State& state = State::get();
  const std::scoped_lock lock(state.mutex);
  if (trace.action_ == Trace::ALLOC) {
    auto* home = resolve(state, static_cast<cudaStream_t>(trace.stream_), trace.device_);
    state.blocks[trace.addr_] = {.bytes = trace.size_, .device = trace.device_, .home = home};
  }
  if (trace.action_ != Trace::FREE_COMPLETED) return;
  const Block block = state.blocks.extract(trace.addr_).mapped();
  for (const auto& [stream, count] : block.uses) {
    if (std::max(block.home->clock[stream], host_clock()[stream]) >= count) continue;
    fail(c10::str("a block of ", block.bytes,
                  " bytes was freed while another stream may be using it"));
  }
}

}  // namespace

void fail(const std::string& reason) {
  std::cerr << c10::str("CUDA double: ", reason, "\n");
  std::_Exit(70);
}

std::string setting(const char* name, const char* usual) {
  const char* value = std::getenv(c10::str("MESHTRAIN_DOUBLE_", name).c_str());
  return value == nullptr ? usual : value;
}

void note(const std::string& event) {
  thread_local std::set<std::string> noted;
  if (noted.insert(event).second) std::ofstream(setting("LOG"), std::ios::app) << event + "\n";
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

void* reserve(size_t bytes) {
  static std::once_flag tracking;
  std::call_once(tracking, [] {
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(
        [](const auto& trace) { track(trace); });
  });
  State& state = State::get();
  const std::scoped_lock lock(state.mutex);
  constexpr size_t kPage = 2 << 20;
  char* start = state.addresses + state.reserved;
  state.reserved += (bytes + kPage) / kPage * kPage;
  if (state.reserved > kAddressSpace) fail("its addresses have run out");
  return start;
}

bool is_device_address(const void* address) {
  const char* first = State::get().addresses;
  return address >= first && address < first + kAddressSpace;
}

char* on_host(const void* address) {
  char* first = State::get().addresses;
  return first + kAddressSpace + (static_cast<const char*>(address) - first);
}

cudaStream_t make_stream() {
  State& state = State::get();
  const std::scoped_lock lock(state.mutex);
  CUstream_st& stream = state.streams.emplace_back();
  stream.device = current_device();
  return &stream;
}

void submit(cudaStream_t stream, Work work) {
  note(work.name + (stream == nullptr ? "" : " on a side stream"));
  profile_kernel(work.name, stream != nullptr);
  State& state = State::get();
  std::unique_lock lock(state.mutex);
  stream = resolve(state, stream);
  if (stream->device != current_device())
    fail(work.name + " is on the wrong device for its stream");
  const char* loading = std::getenv("CUDA_MODULE_LOADING");
  const bool is_lazy = loading == nullptr || std::string_view(loading) != "EAGER";
  if (is_lazy && !work.waits_for_peers && state.loaded_kernels.insert(work.name).second) {
    state.progress.wait(lock, [&, running = state.waiting_for_peers] { return is_done(running); });
  }
  const bool by_caller = !work.run;
  enqueue(stream, by_caller ? [] {} : std::move(work.run));
  const uint64_t place = stream->clock[stream];
  if (work.waits_for_peers) state.waiting_for_peers[stream] = place;
  for (const void* memory : work.memory) {
    Block& block = block_at(state, memory, work.name);
    if (block.device != stream->device) {
      fail(c10::str(work.name, " on GPU ", stream->device,
                    " was given memory of the wrong device, ", block.device));
    }
    block.uses[stream] = place;
  }
  // A real host would not have waited, so its clock learns nothing.
  if (by_caller) state.progress.wait(lock, [&] { return stream->done >= place; });
}

Clock record(cudaStream_t stream) {
  State& state = State::get();
  const std::scoped_lock lock(state.mutex);
  return resolve(state, stream)->clock;
}

Clock record(cudaStream_t stream, std::function<void()> on_arrival) {
  State& state = State::get();
  const std::scoped_lock lock(state.mutex);
  stream = resolve(state, stream);
  enqueue(stream, std::move(on_arrival));
  return stream->clock;
}

void wait_on_stream(cudaStream_t stream, const Clock& event) {
  State& state = State::get();
  const std::scoped_lock lock(state.mutex);
  stream = resolve(state, stream);
  merge(stream->clock, event);
  enqueue(stream, [event] { wait_on_host(event); });
}

bool has_happened(const Clock& event) {
  const std::scoped_lock lock(State::get().mutex);
  if (is_done(event)) merge(host_clock(), event);
  return is_done(event);
}

void wait_on_host(const Clock& event) {
  State& state = State::get();
  std::unique_lock lock(state.mutex);
  state.progress.wait(lock, [&] { return is_done(event); });
  merge(host_clock(), event);
}

void synchronize(cudaStream_t stream) {
  thread_local int64_t times = 0;
  note(c10::str("the host waits, number ", ++times));
  wait_on_host(record(stream));
}

void wait_for_all_streams() {
  Clock all;
  {
    const std::scoped_lock lock(State::get().mutex);
    for (const CUstream_st& stream : State::get().streams) merge(all, stream.clock);
  }
  wait_on_host(all);
}

}  // namespace meshtrain::cuda_double
