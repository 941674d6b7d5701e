#pragma once

// Errors, the log and text for messages.

#include "diagnostics/error.h"
#include "diagnostics/log.h"
#include "diagnostics/stopwatch.h"
#include "diagnostics/text.h"
#include "diagnostics/trace.h"
