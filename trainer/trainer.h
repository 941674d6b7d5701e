#pragma once

// From a config to a run: parse, resolve, build, train.

#include "trainer/config/format.h"
#include "trainer/config/parse.h"
#include "trainer/optimizer.h"
#include "trainer/report/metrics.h"
#include "trainer/setup/job.h"
#include "trainer/setup/layout.h"
#include "trainer/setup/options.h"
#include "trainer/setup/registry.h"
#include "trainer/setup/resolve_layout.h"
#include "trainer/step/engine.h"
#include "trainer/train.h"
