meshtrain_library(trainer TORCH COLD
  SOURCES accountant.cpp agreement.cpp bitwise.cpp choices.cpp describe.cpp evaluator.cpp
    hardware.cpp health.cpp kernel_choice.cpp launch_site.cpp layer_stats.cpp meters.cpp micro_batches.cpp norms.cpp
    optimizer.cpp parallel_model.cpp profiler.cpp split_check.cpp summation.cpp train.cpp
    trace_file.cpp transforms.cpp
  USES job report)
