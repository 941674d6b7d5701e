#pragma once

// Tokenizers, token files, and the samples that a run draws from them.

#include "data/corpus.h"
#include "data/inputs.h"
#include "data/mixture.h"
#include "data/prefetcher.h"
#include "data/run_order.h"
#include "data/tasks/task.h"
#include "data/token_file.h"
#include "data/tokenize.h"
#include "data/tokenizers/tokenizer.h"
