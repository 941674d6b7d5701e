#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "diagnostics/log.h"
#include "io/file.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// `--section.key=value`, in any of its spellings.
struct Override {
  std::string key;
  std::string value;
};

/// Takes the overrides out of a command line: the options with a dot in their name.
std::vector<Override> extract_overrides(std::vector<std::string>& arguments);

/// `origin` names the text in errors.
Config parse_config(std::string_view toml, const std::string& origin,
                    const std::vector<Override>& overrides = {}, const Log& log = {});
Config load_config(const io::Path& file, const std::vector<Override>& overrides = {},
                   const Log& log = {});

}  // namespace meshtrain::trainer
