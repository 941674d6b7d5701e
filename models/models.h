#pragma once

// Model families, and the blocks that they share.

#include "models/common/decoder.h"
#include "models/family.h"
#include "models/hf/config.h"
