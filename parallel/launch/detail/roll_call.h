#pragma once

#include "parallel/comm/backends.h"

namespace meshtrain::parallel {

/// Advice for a rank that has waited for another in vain.
constexpr const char* kIfTokenizing =
    ". If that machine is still tokenizing, raise the key, or run `meshtrain tokenize` first";

/// Calls `attempt` until it succeeds, less and less often. False once `patience` is over.
bool keep_trying(std::chrono::seconds patience, const std::function<bool()>& attempt);

/// Waits until all ranks have come, or names those that have not. Returns the part of `store` that
/// is this start's own, since a launcher's store outlives the ranks that it restarts.
Store call_the_roll(const Store& store, const LaunchEnvironment& launch,
                    std::chrono::seconds patience);

}  // namespace meshtrain::parallel
