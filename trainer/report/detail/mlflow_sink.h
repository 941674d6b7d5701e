#pragma once

#include <memory>

#include "diagnostics/log.h"
#include "trainer/config/config.h"
#include "trainer/report/sink.h"

namespace meshtrain::trainer {

/// Follows the run's metrics.jsonl on a thread of its own, and sends it and the resolved config to
/// `metrics.mlflow_uri`. Add it after the sink that writes that file.
std::unique_ptr<MetricsSink> mlflow_sink(Config config, const Log& log);

}  // namespace meshtrain::trainer
