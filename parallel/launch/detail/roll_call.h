#pragma once

#include "parallel/comm/backends.h"

namespace meshtrain::parallel {

/// The hint appended to a rendezvous timeout error.
constexpr const char* kIfTokenizing =
    ". If that machine is still tokenizing, raise the key, or run `meshtrain tokenize` first";

/// Retries `attempt` with backoff until it succeeds. Returns false after the timeout `patience`.
bool keep_trying(std::chrono::seconds patience, const std::function<bool()>& attempt);

/// Waits for all ranks at the rendezvous, or throws and names the missing ones. Returns a prefix of
/// `store` unique to this start, since a launcher's store outlives the ranks that it restarts.
Store call_the_roll(const Store& store, const LaunchEnvironment& launch,
                    std::chrono::seconds patience);

}  // namespace meshtrain::parallel
