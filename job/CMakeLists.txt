meshtrain_library(job TORCH COLD
  SOURCES agreement.cpp bitwise.cpp config.cpp data_options.cpp device_choice.cpp dump_folder.cpp
    format.cpp ignored_keys.cpp layout.cpp old_checkpoints.cpp parse.cpp pipeline_plan.cpp
    recent_steps.cpp registry.cpp resolve.cpp restore.cpp resumed_config.cpp rollback.cpp
    run_state.cpp saved_config.cpp saving.cpp starting_point.cpp step_spec.cpp stored_weights.cpp
    tokenizer_choice.cpp toml_file.cpp launch_record.cpp repeat.cpp secrets.cpp split_keys.cpp
  USES checkpoint data models optim report
  LINKS tomlplusplus::tomlplusplus)
# This source redefines the macros for assertions.
set_source_files_properties(toml_file.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
