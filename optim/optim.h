#pragma once

// Optimizers and learning-rate schedules.

#include "optim/adamw.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "optim/sharded_optimizer.h"
