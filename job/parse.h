#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "diagnostics/log.h"
#include "io/file.h"
#include "job/config.h"

namespace meshtrain::job {

/// `--section.key=value`, in any of its spellings.
struct Override {
  std::string key;
  std::string value;
};

// Below, `origin` names the text in errors.

/// Takes the overrides out of a command line: the options with a dot in their name.
std::vector<Override> extract_overrides(std::vector<std::string>& arguments,
                                        const Registry& registry = Registry::built_in());

Config parse_config(std::string_view toml, const std::string& origin,
                    const std::vector<Override>& overrides = {}, const Log& log = {},
                    const Registry& registry = Registry::built_in());
/// Returns a config file's text, and refuses a file beyond all reasonable size.
std::string read_config_text(const io::Path& file);
Config load_config(const io::Path& file, const std::vector<Override>& overrides = {},
                   const Log& log = {}, const Registry& registry = Registry::built_in());
/// Returns the config as if these had been given on the command line too.
Config with_overrides(Config config, const std::vector<Override>& overrides, const Log& log = {});

/// Parses a config that a run wrote. That may have been another program's, so it accepts a family
/// or an optimizer that `registry` does not have, with its keys.
Config parse_saved_config(std::string_view toml, const std::string& origin,
                          const Registry& registry = Registry::built_in());

}  // namespace meshtrain::job
