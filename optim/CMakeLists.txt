meshtrain_library(optim TORCH
  SOURCES adamw.cpp schedule.cpp sharded_optimizer.cpp
  USES parallel)
