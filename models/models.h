#pragma once

// Model families, and the blocks that they share.

#include "models/common/decoder.h"
#include "models/common/feed_forward.h"
#include "models/common/plan.h"
#include "models/family.h"
#include "models/hf/config.h"
