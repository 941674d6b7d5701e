meshtrain_library(device TORCH
  SOURCES arena.cpp cgroup.cpp cpu.cpp gpu_models.cpp kineto.cpp memory.cpp peak_flops.cpp
    span.cpp stream.cpp threads.cpp
  USES io
  LINKS PkgConfig::highway)
# Highway includes it again for every instruction set.
set_source_files_properties(peak_flops.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
meshtrain_cuda_sources(device WITH gpu_cuda.cpp WITHOUT gpu_absent.cpp)
