#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace meshtrain::trainer {

/// The fields of one logged step, in order, without the step's number.
using MetricsRow = std::vector<std::pair<std::string, std::variant<int64_t, double>>>;

/// The field with the seconds since 1970, in UTC.
constexpr const char* kTimestampField = "timestamp";

/// A place that metrics go to. Only rank 0 has any.
class MetricsSink {
 public:
  enum class Ending : uint8_t { kFinished, kStopped, kFailed };

  MetricsSink() = default;
  MetricsSink(const MetricsSink&) = delete;
  MetricsSink& operator=(const MetricsSink&) = delete;
  virtual ~MetricsSink() = default;

  virtual void write(int64_t step, const MetricsRow& row) = 0;
  virtual void close(Ending /*ending*/) {}
};

}  // namespace meshtrain::trainer
