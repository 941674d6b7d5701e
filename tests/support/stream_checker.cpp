#include "tests/support/stream_checker.h"

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "diagnostics/stopwatch.h"
#include "diagnostics/text.h"
#include "kernels/dispatch.h"

namespace meshtrain::test {
namespace {

constexpr size_t kCompute = 0;

struct Entry {
  enum class Kind : uint8_t { kRead, kWrite, kRecord, kWait };

  Kind kind;
  size_t stream;
  const char* begin = nullptr;
  const char* end = nullptr;
  std::string what;
  size_t event = 0;  ///< of a wait: the place of its record
};
using Kind = Entry::Kind;

}  // namespace

// LibTorch's hooks find it among the thread's debugging information.
class StreamChecker::History final : public c10::MemoryReportingInfoBase {
 public:
  void touch(size_t stream, Kind kind, const at::Tensor& tensor, const std::string& what) {
    if (!tensor.defined() || tensor.numel() == 0 || tensor.storage().data() == nullptr) return;
    int64_t extent = 1;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      extent += (tensor.size(dim) - 1) * tensor.stride(dim);
    const auto* begin = static_cast<const char*>(tensor.const_data_ptr());
    entries.push_back({kind, stream, begin, begin + (extent * tensor.element_size()), what});
  }

  // New memory counts as written, since a GPU's allocator hands out what the compute stream may
  // still be using.
  void reportMemoryUsage(void* address, int64_t bytes, size_t /*allocated*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    const auto* begin = static_cast<const char*>(address);
    if (on_compute)
      entries.push_back({Kind::kWrite, kCompute, begin, begin + std::abs(bytes),
                         bytes > 0 ? "an allocation" : "a free"});
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  std::vector<std::string> names{"compute"};
  std::vector<Entry> entries;
  bool on_compute = true;
  size_t times_recorded = 0;
  size_t times_passed = 0;
};

namespace {

using History = StreamChecker::History;

class RecordingStream final : public device::Stream {
 public:
  RecordingStream(std::shared_ptr<History> history, size_t index)
      : history_(std::move(history)), index_(index) {}

  Event record() override {
    history_->entries.push_back({.kind = Kind::kRecord, .stream = index_});
    return history_->entries.size() - 1;
  }
  void wait(const Event& event) override {
    history_->entries.push_back(
        {.kind = Kind::kWait, .stream = index_, .event = std::any_cast<size_t>(event)});
  }
  void run(const device::Accesses& accesses, c10::function_ref<void()> enqueue) override {
    for (const at::Tensor& tensor : accesses.reads)
      history_->touch(index_, Kind::kRead, tensor, "a read");
    for (const at::Tensor& tensor : accesses.writes)
      history_->touch(index_, Kind::kWrite, tensor, "a write");
    history_->on_compute = false;
    enqueue();
    history_->on_compute = true;
  }

  Event record_time() override { return Time{++history_->times_recorded, clock_.seconds()}; }
  bool has_passed(const Event& time) override {
    return std::any_cast<Time>(time).number <= history_->times_passed;
  }
  double seconds_between(const Event& first_time, const Event& last_time) override {
    TORCH_CHECK(has_passed(first_time) && has_passed(last_time), "a time was read too early");
    return std::any_cast<Time>(last_time).seconds - std::any_cast<Time>(first_time).seconds;
  }

 private:
  struct Time {
    size_t number;
    double seconds;
  };

  Stopwatch clock_;
  std::shared_ptr<History> history_;
  size_t index_;
};

std::unique_ptr<at::ObserverContext> note_operator(const at::RecordFunction& call) {
  auto* history =
      dynamic_cast<History*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
  const std::optional<c10::FunctionSchema> schema = call.operator_schema();
  if (history == nullptr || !history->on_compute || !schema ||
      schema->name().starts_with("aten::new_"))
    return nullptr;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    const c10::AliasInfo* alias = schema->arguments().at(i).alias_info();
    if (alias != nullptr && !alias->isWrite()) continue;  // a view reads nothing
    const c10::IValue input = call.inputs()[i];
    std::vector<at::Tensor> tensors =
        input.isTensorList() ? input.toTensorVector() : std::vector<at::Tensor>();
    if (input.isTensor()) tensors.push_back(input.toTensor());
    for (const at::Tensor& tensor : tensors) {
      history->touch(kCompute, alias == nullptr ? Kind::kRead : Kind::kWrite, tensor,
                     schema->name());
    }
  }
  return nullptr;
}

bool conflict(const Entry& first, const Entry& second) {
  return first.begin < second.end && second.begin < first.end &&
         (first.kind == Kind::kWrite || second.kind == Kind::kWrite);
}

}  // namespace

struct StreamChecker::Hooks {
  c10::DebugInfoGuard memory;
  at::CallbackHandle operators =
      at::addThreadLocalCallback(at::RecordFunctionCallback(note_operator)
                                     .needsInputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
};

StreamChecker::StreamChecker()
    : history_(std::make_shared<History>()),
      hooks_(new Hooks{.memory = {c10::DebugInfoKind::PROFILER_STATE, history_}}) {
  kernels::force_variant_of_all(kernels::Variant::kReference);
}

StreamChecker::~StreamChecker() {
  kernels::force_variant_of_all(std::nullopt);
  at::removeCallback(hooks_->operators);
}

device::Streams StreamChecker::streams() const {
  const auto make = [history = history_](const std::string& name) {
    history->names.push_back(name);
    return std::make_shared<RecordingStream>(history, history->names.size() - 1);
  };
  return {.compute = std::make_shared<RecordingStream>(history_, kCompute),
          .make = make,
          .concurrent = true};
}

void StreamChecker::synchronize() const { history_->times_passed = history_->times_recorded; }

std::vector<StreamChecker::WaitName> StreamChecker::waits() const {
  std::vector<WaitName> all;
  for (const Entry& entry : history_->entries) {
    if (entry.kind != Kind::kWait) continue;
    all.push_back(concat(history_->names[entry.stream], " waits for ",
                         history_->names[history_->entries[entry.event].stream]));
  }
  return all;
}

// With vector clocks: each stream knows how many of every stream's accesses lie before its next.
std::string StreamChecker::first_race(const std::function<bool(size_t)>& left_out) const {
  using Clock = std::vector<size_t>;
  const size_t count = history_->names.size();
  std::vector<Clock> clocks(count, Clock(count));
  std::vector<std::vector<const Entry*>> accesses(count);
  std::map<size_t, Clock> events;
  size_t waits_seen = 0;
  for (size_t place = 0; place < history_->entries.size(); ++place) {
    const Entry& entry = history_->entries[place];
    Clock& known = clocks[entry.stream];
    if (entry.kind == Kind::kRecord) {
      events[place] = known;
    } else if (entry.kind == Kind::kWait) {
      if (left_out && left_out(waits_seen++)) continue;
      std::ranges::transform(known, events.at(entry.event), known.begin(), std::ranges::max);
    } else {
      for (size_t other = 0; other < count; ++other) {
        for (const Entry* earlier : std::span(accesses[other]).subspan(known[other])) {
          if (!conflict(*earlier, entry)) continue;
          return concat(entry.what, " on ", history_->names[entry.stream], " races with ",
                        earlier->what, " on ", history_->names[other]);
        }
      }
      accesses[entry.stream].push_back(&entry);
      ++known[entry.stream];
    }
  }
  return "";
}

}  // namespace meshtrain::test
