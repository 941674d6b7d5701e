#pragma once

#include "kernels/adamw.h"
#include "kernels/attention.h"
#include "kernels/copies.h"
#include "kernels/cross_entropy.h"
#include "kernels/gated_activation.h"
#include "kernels/grouped_matmul.h"
#include "kernels/matmul.h"
#include "kernels/random.h"
#include "kernels/rms_norm.h"
#include "kernels/rope.h"
#include "kernels/sum_rows.h"
