#pragma once

#include <string>
#include <vector>

#include "diagnostics/log.h"
#include "io/file.h"
#include "job/config.h"

namespace meshtrain::job {

struct MeshSpec;

/// Writes every key that applies. Parsing the text gives the same config.
std::string to_toml(Config config);
/// Returns the same keys in the same order, by their full names, for code that sees no Config.
io::Table to_table(Config config);

/// Lists each key with its default, its values and its help.
std::string key_help(const Registry& registry);
/// Lists the built-in keys as the Markdown of docs/config-keys.md.
std::string key_reference();

/// It leaves out the keys of a family or an optimizer that neither config has chosen.
std::vector<io::KeyDifference> differences(Config first, Config second);

/// Returns the config with the keys and the global batch of that mesh.
Config with_mesh(Config config, const MeshSpec& mesh);
/// Returns the flags that turn `given` into `chosen`, as a shell takes them. The keys in `also`
/// get a flag even where the two agree.
std::string flags_between(const Config& given, const Config& chosen,
                          std::set<std::string> also = {});
/// Returns the flags that put `given` on that mesh.
std::string flags_for(const Config& given, const MeshSpec& mesh);

/// Writes config.toml in the config's dump folder. A user's file of that name is set aside.
void write_resolved_config(const Config& config, const Log& log);
/// Whether `write_resolved_config` wrote the file.
bool is_resolved_config(const io::Path& file);

}  // namespace meshtrain::job
