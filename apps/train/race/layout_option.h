#pragma once

#include <string>
#include <vector>

#include "job/layout.h"
#include "job/parse.h"

namespace meshtrain::app {

/// The value of one `--layout`: degrees, and keys that hold for that layout alone.
struct LayoutOption {
  /// Parses "pp=2,tp=2,training.local_batch_size=8". A comma in quotes or brackets is part of a
  /// value. The keys are checked only when they are applied to a config.
  static LayoutOption parse(const std::string& text);

  /// Spells the option as the name of a folder. A value that is long, or is more than a plain word,
  /// appears as its hash, so the name holds no path and no password.
  [[nodiscard]] std::string folder_name() const;
  [[nodiscard]] bool sets(const std::string& key) const;

  job::Layout layout;
  std::vector<job::Override> keys;
};

}  // namespace meshtrain::app
