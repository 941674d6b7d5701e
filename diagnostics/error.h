#pragma once

#include <stdexcept>

#include "diagnostics/text.h"

namespace meshtrain {

/// A runtime failure. Its message, concatenated from the arguments, is all that the user sees.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(concat(parts...)) {}
};

/// The command line, the config or an input file is invalid. The message names the file or key, the
/// value, and what would be valid.
class InputError : public Error {
 public:
  using Error::Error;
};

/// Another rank stopped responding. The root cause, if any, is in that rank's own error.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// Returns what `attempt` does, or an empty value if it throws an InputError.
template <class Attempt>
auto unless_refused(const Attempt& attempt) -> decltype(attempt()) {
  try {
    return attempt();
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace meshtrain
