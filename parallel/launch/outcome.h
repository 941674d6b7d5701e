#pragma once

#include <cstdint>
#include <string>

namespace meshtrain::parallel {

/// How a run ended.
struct Outcome {
  int status = 0;
  std::string error;        ///< empty unless there is something to tell the user
  bool is_orderly = false;  ///< whether a rank reported an error of its own, and so may have saved
};

/// Which rank caused a reported error.
enum class Blame : uint8_t {
  kOwn,
  kPeer,   ///< another rank, which may report the root cause
  kNamed,  ///< the message already names the rank
};

}  // namespace meshtrain::parallel
