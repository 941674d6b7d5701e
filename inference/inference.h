#pragma once

// Evaluating and sampling a checkpoint.

#include "inference/generator.h"
#include "inference/stored_weights.h"
#include "inference/whole_model.h"
