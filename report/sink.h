#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace meshtrain::report {

/// The fields of one logged step, in order, without the step's number.
using Row = std::vector<std::pair<std::string, std::variant<int64_t, double, std::string>>>;

/// The field with the seconds since 1970, in UTC.
constexpr const char* kTimestampField = "timestamp";

inline double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// A place that metrics go to. Only rank 0 has any.
class Sink {
 public:
  enum class Ending : uint8_t { kFinished, kStopped, kFailed };

  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  virtual void write(int64_t step, const Row& row) = 0;
  virtual void close(Ending /*ending*/) {}
};

}  // namespace meshtrain::report
