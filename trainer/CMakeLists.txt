meshtrain_library(config
  SOURCES config/format.cpp config/ignored_keys.cpp config/keys.cpp config/parse.cpp
  USES diagnostics io
  LINKS tomlplusplus::tomlplusplus)

meshtrain_library(trainer TORCH
  SOURCES agreement.cpp batches.cpp datasets.cpp dump_folder.cpp engine.cpp generator.cpp
    hardware.cpp health.cpp hugging_face.cpp job.cpp kernel_choice.cpp layout.cpp lr_schedule.cpp
    metrics.cpp model_sizes.cpp optimizer.cpp parallelize.cpp restore.cpp saver.cpp starting_point.cpp
    tensorboard.cpp train.cpp validation.cpp whole_model.cpp
    planning/estimate.cpp planning/ledger.cpp planning/machine.cpp planning/memory_check.cpp
    planning/rank_replay.cpp planning/unit_cost.cpp
  USES checkpoint config data models)
