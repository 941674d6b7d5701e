meshtrain_library(nn TORCH UNIT_SIZE 5
  SOURCES attention_core.cpp autograd.cpp embedding.cpp linear.cpp lm_head.cpp loss_term.cpp
    model.cpp module.cpp ordered_sums.cpp parameter.cpp probe.cpp random_state.cpp rms_norm.cpp
    rope.cpp gated_activation.cpp tape.cpp variable.cpp without_dropout.cpp
    experts.cpp mixture_of_experts.cpp projection.cpp router.cpp detail/product.cpp detail/token_dispatch.cpp
    detail/attention_sinks.cpp detail/expert_biases.cpp
    delta_core.cpp detail/delta_scan.cpp micro_batch.cpp
  USES diagnostics io kernels)
# These two include LibTorch's slowest headers, which an edit to a layer should not pay for.
set_source_files_properties(autograd.cpp without_dropout.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
