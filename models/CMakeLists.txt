meshtrain_library(models TORCH
  SOURCES family.cpp hf_config.cpp
    llama3/family.cpp llama3/model.cpp llama3/plan.cpp
    qwen3/family.cpp qwen3/model.cpp qwen3/plan.cpp
  USES nn parallel)
