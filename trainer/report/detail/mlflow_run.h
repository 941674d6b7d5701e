#pragma once

#include <deque>
#include <map>

#include "diagnostics/log.h"
#include "io/file.h"
#include "trainer/report/detail/mlflow_client.h"

namespace meshtrain::trainer {

/// Copies a metrics file to an MLflow run. The name and the file's first line identify the run, and
/// a tag of the run says how far it has come. So a resume finds both, and nothing else is stored.
class MlflowRun {
 public:
  struct Options {
    std::string uri;
    std::string experiment;
    std::string name;
    std::string description;
    std::map<std::string, std::string> params;
    io::Path file;
  };

  /// The lines that the file has by now may have been sent before.
  MlflowRun(Options options, MlflowTraffic& traffic, Log log);

  /// Makes one request, or a few to find the run. Returns false if all has been sent. If it
  /// throws, it can be called again.
  bool send_next();
  /// As in "FINISHED".
  void set_status(const std::string& status);

 private:
  struct Line {
    io::Json fields;
    int64_t end;  ///< in the file
  };

  [[nodiscard]] std::deque<Line> unsent_lines() const;
  [[nodiscard]] std::string find_experiment();
  void open();
  void queue_params(const std::map<std::string, std::string>& known);
  bool queue_metrics();

  Options options_;
  MlflowClient client_;
  Log log_;
  io::File file_;
  int64_t earlier_bytes_;
  int64_t queued_bytes_ = 0;
  std::string run_id_;
  double sent_until_ = -1;        ///< the timestamp of the last line that an earlier process sent
  std::deque<io::Json> batches_;  ///< for runs/log-batch
  bool told_of_refusal_ = false;
};

}  // namespace meshtrain::trainer
