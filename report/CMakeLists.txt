meshtrain_library(report TORCH COLD UNIT_SIZE 40
  SOURCES file_sinks.cpp logger.cpp mlflow_client.cpp mlflow_run.cpp mlflow_sink.cpp stats.cpp
    costs.cpp tensorboard.cpp launches.cpp
  USES checkpoint data
  LINKS PkgConfig::curl)

include(compare/compare.cmake)
