#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "diagnostics/error.h"
#include "io/json.h"

namespace meshtrain::trainer {

/// A request that failed. Its message has no text of the server's, which might repeat a credential.
class MlflowError : public Error {
 public:
  MlflowError(int64_t http_status, const std::string& message)
      : Error(message), status(http_status) {}

  int64_t status;  ///< 0 without an answer
};

/// MLflow's REST API, with the credentials and TLS settings of its usual environment variables.
class MlflowClient {
 public:
  /// Setting `cancelled` ends a request within a second.
  MlflowClient(std::string uri, const std::atomic<bool>& cancelled);

  /// `endpoint` is as in "runs/create".
  io::Json post(const std::string& endpoint, const io::Json& body);
  io::Json get(const std::string& endpoint, const std::string& field, const std::string& value);

 private:
  io::Json send(const std::string& endpoint_and_query);

  std::string base_;
  std::shared_ptr<void> headers_;
  std::shared_ptr<void> curl_;
};

}  // namespace meshtrain::trainer
