#pragma once

#include <string>
#include <vector>

#include "job/config.h"

// Copies of a command and of a config that are safe to share. Each secret becomes "***".
namespace meshtrain::job {

/// Hides a URL's user, password and query, and whatever is named or looks like a credential.
std::vector<std::string> without_secrets(const std::vector<std::string>& command);
/// A path that merely looks like a credential stays, since the run could not be repeated without
/// it.
Config without_secrets(Config config);

}  // namespace meshtrain::job
