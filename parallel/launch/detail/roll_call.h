#pragma once

#include "parallel/comm/backends.h"
#include "parallel/launch/launch_environment.h"

namespace meshtrain::parallel {

/// The hint appended to a rendezvous timeout error.
constexpr const char* kIfTokenizing =
    ". If that machine is still tokenizing, raise the key, or run `meshtrain tokenize` first";

/// The counter that a rank raises for as long as it lives: in the roll call, and then in its watch.
std::string beat_of(int rank);
/// The key that a process sets in a round, when it has come to replace that round's rank.
std::string successor_of(int rank);

/// Returns the polling interval, which caps the store's load at some thousands of calls a second.
double seconds_between_looks(int ranks);

/// Retries `attempt` with backoff until it succeeds. Returns false after the timeout `patience`.
bool keep_trying(std::chrono::seconds patience, const std::function<bool()>& attempt);

/// Waits for all ranks at the rendezvous, or throws and names the missing ones. Returns a prefix of
/// `store` unique to this start, since a launcher's store outlives the ranks that it restarts.
/// Returns null if the store was that of an earlier start, and has gone. Then call its successor.
Store call_the_roll(const Store& store, const LaunchEnvironment& launch,
                    std::chrono::seconds patience);

}  // namespace meshtrain::parallel
