#pragma once

// DTensors, the four kinds of parallelism, and starting ranks.

#include "parallel/comm/world.h"
#include "parallel/context/context_parallel.h"
#include "parallel/dtensor/state_dict.h"
#include "parallel/expert/expert_parallel.h"
#include "parallel/fsdp/sharded_model.h"
#include "parallel/launch/launcher.h"
#include "parallel/launch/rendezvous.h"
#include "parallel/pipeline/partition.h"
#include "parallel/pipeline/pipeline.h"
#include "parallel/tensor/styles.h"
