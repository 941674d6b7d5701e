meshtrain_library(planner TORCH
  SOURCES calibration.cpp cost_bound.cpp estimate.cpp ledger.cpp machine.cpp
    memory_check.cpp meta_run.cpp printer.cpp rank_replay.cpp search.cpp search_space.cpp
    step_time.cpp
  USES trainer)
