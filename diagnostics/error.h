#pragma once

#include <stdexcept>

#include "diagnostics/text.h"

namespace meshtrain {

/// A failure while running. Its message is all that the user sees.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(concat(parts...)) {}
};

/// The command line, the config or an input file was refused. The message names the file or key,
/// the value, and what would be right.
class InputError : public Error {
 public:
  using Error::Error;
};

/// Another rank stopped answering. The cause, if there is one, is that rank's error.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace meshtrain
