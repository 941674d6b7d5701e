meshtrain_library(device TORCH
  SOURCES arena.cpp cpu.cpp memory.cpp peak_flops.cpp threads.cpp
  USES diagnostics
  LINKS PkgConfig::highway)
