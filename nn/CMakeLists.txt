meshtrain_library(nn TORCH
  SOURCES attention_core.cpp autograd.cpp embedding.cpp linear.cpp lm_head.cpp model.cpp module.cpp
    parameter.cpp rms_norm.cpp rope.cpp swiglu.cpp tape.cpp
  USES diagnostics io kernels)
