#pragma once

// Processors, GPUs, threads and memory.

#include "device/cpu.h"
#include "device/gpu.h"
#include "device/memory.h"
#include "device/stream.h"
#include "device/threads.h"
#include "device/transfer.h"
