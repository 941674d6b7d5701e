meshtrain_library(device TORCH
  SOURCES arena.cpp cgroup.cpp cpu.cpp gpu_models.cpp memory.cpp peak_flops.cpp stream.cpp
    threads.cpp
  USES diagnostics
  LINKS PkgConfig::highway)
meshtrain_cuda_sources(device WITH gpu_cuda.cpp WITHOUT gpu_absent.cpp)
