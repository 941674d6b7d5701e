#include <set>

#include "io/json.h"
#include "tests/support/program.h"
#include "trainer/trace_file.h"

namespace meshtrain::test {
namespace {

using TraceEvents = std::vector<io::Json>;

TraceEvents events_with(const TraceEvents& events, const char* key, const io::Json& value) {
  TraceEvents found;
  std::ranges::copy_if(events, std::back_inserter(found), [&](const io::Json& event) {
    return event.value(key, io::Json()) == value;
  });
  return found;
}

/// The distinct values that the events have at a JSON pointer.
std::set<io::Json> values_at(const TraceEvents& events, const char* pointer) {
  std::set<io::Json> values;
  const io::Json::json_pointer path(pointer);
  for (const io::Json& event : events) {
    if (event.contains(path)) values.insert(event.at(path));
  }
  return values;
}

double end_of_event(const io::Json& event) {
  return event.at("ts").get<double>() + event.at("dur").get<double>();
}

class Traces : public SmallRun {
 protected:
  [[nodiscard]] Arguments traced(const std::string& name, const std::string& flags) const {
    return train(name, "--profiling.enable_profiling --training.global_batch_size=2 " + flags);
  }
  [[nodiscard]] TraceEvents events_of(const std::string& name, int step) const {
    const io::Path file = folder / name / "profile_traces" / concat("step-", step, ".json");
    return io::parse_json(io::read_file(file)).at("traceEvents");
  }
  [[nodiscard]] std::string files_of(const std::string& name) const {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(folder / name / "profile_traces"))
      names.insert(entry.path().filename());
    return join(names);
  }
};

TEST_F(Traces, HaveOurKernelsShapesAndTheCollectivesBytes) {
  const std::string name = "a \"run\"";
  const Result result =
      succeed(traced(name, "--training.steps=2 --profiling.profile_freq=2") + on_layout("tp=2"));
  EXPECT_EQ(result.err, "");
  EXPECT_EQ(files_of(name), "step-2.json");
  for (const int process : {1, 2}) {
    const TraceEvents events = events_with(events_of(name, 2), "pid", process);
    const auto shapes_of = [&](const char* kernel) {
      return values_at(events_with(events, "name", kernel), "/args/Input Dims");
    };
    // A rank has 3 heads of queries, and one each of keys and values, which are 10 wide.
    EXPECT_TRUE(shapes_of("meshtrain::matmul")
                    .contains(io::parse_json("[[24, 50], [24, 37], [37, 50], []]")));
    const std::set<io::Json> attention = shapes_of("meshtrain::attention_forward");
    ASSERT_EQ(attention.size(), 1);
    EXPECT_EQ(attention.begin()->at(0), io::Json({1, 24, 3, 10}));
    EXPECT_EQ(attention.begin()->at(1), io::Json({1, 24, 1, 10}));
    for (const char* other : {"meshtrain::rms_norm_backward", "meshtrain::cross_entropy_gradient",
                              "meshtrain::adamw", "aten::view"}) {
      EXPECT_FALSE(shapes_of(other).empty()) << other;
    }
    const TraceEvents gathers =
        events_with(events_with(events, "cat", "collective"), "name", "tp: all-gather");
    EXPECT_TRUE(values_at(gathers, "/args/bytes").contains(24 * 37 * sizeof(float)));
    EXPECT_EQ(values_at(gathers, "/args/group"), std::set<io::Json>{"tp"});
    EXPECT_EQ(values_at(gathers, "/args/group_size"), std::set<io::Json>{2});
  }
}

TEST_F(Traces, ShowEachRanksSpansAndFlightsOnOneClock) {
  succeed(traced("run", "--training.steps=2 --profiling.profile_freq=2") +
          on_layout("pp=2,fsdp=2"));
  const TraceEvents all = events_of("run", 2);
  EXPECT_EQ(values_at(all, "/pid"), (std::set<io::Json>{1, 2, 3, 4}));
  const TraceEvents updates = events_with(all, "name", "optimizer");
  ASSERT_EQ(updates.size(), 4);
  for (const int process : {1, 2, 3, 4}) {
    const TraceEvents events = events_with(all, "pid", process);
    for (const char* category : {"step", "pipeline", "unit", "optimizer", "launch", "cpu_op"})
      EXPECT_FALSE(events_with(events, "cat", category).empty()) << category;
    const TraceEvents launches = events_with(events, "cat", "launch");
    const TraceEvents waits = events_with(events, "cat", "wait");
    for (const io::Json& launch : launches) {
      const io::Json& number = launch.at("args").at("flight");
      const TraceEvents flight = events_with(events, "id2", {{"local", number.dump()}});
      ASSERT_EQ(flight.size(), 2) << launch;
      EXPECT_EQ(flight[0].at("ts"), launch.at("ts"));
      const auto own_wait = std::ranges::find(
          waits, number, [](const io::Json& one) { return one.at("args").at("flight"); });
      ASSERT_NE(own_wait, waits.end());
      EXPECT_EQ(flight[1].at("ts"), end_of_event(*own_wait));
    }
    // The update needs the norm of all gradients, so it follows every rank's backward.
    for (const io::Json& unit : events_with(events, "cat", "unit")) {
      for (const io::Json& update : updates) EXPECT_LT(end_of_event(unit), update.at("ts"));
    }
  }
}

TEST_F(Traces, FollowTheScheduleAndChangeNoBit) {
  const std::string flags =
      "--training.steps=11 --training.skip_batches=8 --profiling.profile_freq=4 "
      "--profiling.profiler_active=2 --profiling.profiler_warmup=1";
  succeed(traced("traced", flags));
  succeed(train("plain", flags + " --training.global_batch_size=2"));
  expect_same_tensors(step("traced", 11), step("plain", 11));
  EXPECT_EQ(files_of("traced"), "step-4.json");
  EXPECT_EQ(values_at(events_with(events_of("traced", 4), "cat", "step"), "/name"),
            (std::set<io::Json>{"ProfilerStep#3", "ProfilerStep#4"}));
  // The resume starts in the middle of a trace's steps.
  succeed(traced("traced", flags) + words("--training.steps=12"));
  EXPECT_EQ(values_at(events_with(events_of("traced", 12), "cat", "step"), "/name"),
            std::set<io::Json>{"ProfilerStep#12"});
}

TEST_F(Traces, ThatCannotBeWrittenStopTheRunAfterASave) {
  io::make_folder(folder / "run/profile_traces/.rank-1.json.tmp");
  const Result result = run(traced("run", "--profiling.profile_freq=2 --nproc 2"));
  EXPECT_TRUE(ends_with_error(result, 1, {"could not write", ".rank-1.json", "which is saved"}));
}

TEST_F(Traces, OfMemoryNeedAGpuAndSaySo) {
  const Result result = succeed(train(
      "run", "--training.steps=1 --profiling.profile_freq=1 --profiling.enable_memory_snapshot"));
  EXPECT_TRUE(contains(result.err, {"profiling.enable_memory_snapshot writes nothing on a CPU"}));
}

// The host and the GPU have the same pid here, as they may in a container.
constexpr const char* kKinetoFile = R"({"baseTimeNanoseconds": 5000, "traceEvents": [
  {"ph": "M", "name": "thread_name", "pid": 1, "tid": 7, "ts": 0, "args": {"name": "stream 7"}},
  {"ph": "X", "cat": "user_annotation", "name": "head forward", "pid": 1, "tid": 1, "ts": 1.5,
   "dur": 9, "args": {"category": "unit"}},
  {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 1, "tid": 7, "ts": 2.25, "dur": 1},
  {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": 3, "pid": 1, "tid": 7, "ts": 2.25},
  {"ph": "i", "name": "Record Window End", "pid": "", "tid": "", "ts": 20}]})";

TraceEvents events_of_part(int rank, int64_t most_bytes, bool is_outline) {
  const trainer::TracePart part = trainer::trace_part(
      kKinetoFile,
      {.rank = rank, .origin = std::chrono::nanoseconds(1000), .most_bytes = most_bytes});
  EXPECT_EQ(part.is_outline, is_outline);
  EXPECT_TRUE(part.has_gpu_kernels);
  return io::parse_json("[" + part.events + "]");
}

TEST(TracePart, KeepsRanksApartAndMovesTimesToTheOrigin) {
  const TraceEvents first = events_of_part(0, 1 << 20, false);
  const TraceEvents second = events_of_part(1, 1 << 20, false);
  EXPECT_EQ(values_at(second, "/pid"), std::set<io::Json>{2});
  EXPECT_EQ(values_at(second, "/ts"), (std::set<io::Json>{5.5, 6.25}));
  EXPECT_EQ(values_at(second, "/tid").size(), 2);
  EXPECT_EQ(events_with(second, "name", "thread_name").at(0).at("tid"),
            events_with(second, "name", "gemm").at(0).at("tid"));
  EXPECT_NE(values_at(first, "/tid"), values_at(second, "/tid"));
  EXPECT_NE(values_at(first, "/id"), values_at(second, "/id"));
}

TEST(TracePart, ThatIsTooLargeKeepsOnlyOurSpans) {
  EXPECT_EQ(values_at(events_of_part(0, 100, true), "/cat"), std::set<io::Json>{"unit"});
}

}  // namespace
}  // namespace meshtrain::test
