#pragma once

// The fused operations on plain tensors, each with its reference.

#include "kernels/all.h"
