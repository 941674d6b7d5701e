#pragma once

#include <string>

#include "parallel/comm/group.h"

namespace meshtrain::trainer {

std::string host_name();

/// Starts this rank's threads, and returns how many cores they can keep busy. Ranks with the same
/// affinity divide it, so one that its launcher has bound already keeps all that it was given.
double take_cores(int ranks_on_this_machine, bool may_pin, const parallel::Group& everyone);

}  // namespace meshtrain::trainer
