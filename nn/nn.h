#pragma once

// What a model is written with: units, layers, parameters, buffers and loss terms.

#include "nn/attention_core.h"
#include "nn/buffer.h"
#include "nn/delta_core.h"
#include "nn/embedding.h"
#include "nn/gated_activation.h"
#include "nn/linear.h"
#include "nn/lm_head.h"
#include "nn/loss_term.h"
#include "nn/mixture_of_experts.h"
#include "nn/model.h"
#include "nn/projection.h"
#include "nn/rms_norm.h"
#include "nn/tape.h"
#include "nn/token_mixer.h"
#include "nn/weight_gemm.h"
