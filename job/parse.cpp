#include "job/parse.h"

#include <algorithm>
#include <charconv>

#include "diagnostics/error.h"
#include "job/ignored_keys.h"
#include "job/toml_file.h"

namespace meshtrain::job {
namespace {

constexpr const char* kCommandLine = "the command line";

const IgnoredKey* find_ignored(const std::string& name) {
  const auto found = std::ranges::find(ignored_keys(), name, &IgnoredKey::name);
  return found == ignored_keys().end() ? nullptr : &*found;
}

bool is_boolean(const io::Keys& keys, const std::string& name) {
  if (const io::Key* key = keys.find(name)) return key->value.get_if<bool>() != nullptr;
  const IgnoredKey* ignored = find_ignored(name);
  return ignored != nullptr && ignored->is_boolean;
}

[[noreturn]] void refuse_unknown(const io::Keys& keys, const std::string& name,
                                 const std::string& place) {
  std::vector<std::string> all = keys.names();
  std::vector<std::string> in_other_sections;
  std::ranges::copy_if(all, std::back_inserter(in_other_sections), [&](const std::string& key) {
    return io::leaf_of(key) == io::leaf_of(name);
  });
  for (const IgnoredKey& key : ignored_keys()) all.push_back(key.name);
  auto guess = nearest(name, in_other_sections.empty() ? all : in_other_sections);
  if (!guess && !in_other_sections.empty()) guess = in_other_sections.front();
  throw InputError(
      place, ": unknown key ", name, ". ",
      guess ? concat("Did you mean ", *guess, "?") : "`meshtrain train --help` lists the keys");
}

template <class Number>
bool parse_fully(const std::string& text, Number& number) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc() && stop == end;
}

io::Value value_of_word(const std::string& word, bool wants_text) {
  if (word == "None") return {};
  if (wants_text) {
    const bool quoted = word.size() > 1 && word.front() == '"' && word.back() == '"' &&
                        std::ranges::count(word, '"') == 2;
    return quoted ? word.substr(1, word.size() - 2) : word;
  }
  std::string plain = lowercase(word);
  if (plain == "true" || plain == "false") return plain == "true";
  std::erase(plain, '_');
  if (int64_t integer = 0; parse_fully(plain, integer)) return integer;
  if (double real = 0; parse_fully(plain, real)) return real;
  return word;
}

/// `key` is null for a key that does nothing here. A list is spelt as in TOML.
Assignment assignment_of(const Override& given, const io::Key* key) {
  const bool is_list = given.value.starts_with('[');
  const io::Value value =
      is_list && key != nullptr && key->value.get_if<io::List>() != nullptr
          ? read_toml("list = " + given.value, "--" + given.key).at("list").value
          : value_of_word(given.value,
                          key != nullptr && key->value.get_if<std::string>() != nullptr);
  return {.value = value,
          .spelling = is_list || value.is_unset() ? given.value : value.to_toml(),
          .place = kCommandLine};
}

/// Refuses an unknown key, and one of torchtitan's without whose effect the run would be another.
void pass_over(const std::string& name, const Assignment& given, const io::Keys& keys,
               const Log& log) {
  const IgnoredKey* ignored = find_ignored(name);
  if (ignored == nullptr) refuse_unknown(keys, name, given.place);
  if (!ignored->asks_for_something(given.spelling)) return;
  const std::string request =
      concat(given.place, ": ", name, " is ",
             given.value.get_if<io::List>() == nullptr ? given.spelling : "set",
             ", but meshtrain does not do that");
  if (ignored->changes_the_run)
    throw InputError(request,
                     ", and the run would not be the one that it asks for. Remove the key");
  log.warn(request, ", and ignores it",
           name.ends_with(".dataset") ? concat(". It takes its data from ", name, "_path") : "");
}

void assign(Config& config, Assignments assignments, const std::vector<Override>& overrides,
            const Log& log) {
  // The two names come first, since they decide whose declaration of a key counts.
  for (const bool names_only : {true, false}) {
    io::Keys keys = io::Keys::of(config);
    for (const Override& given : overrides)
      assignments[given.key] = assignment_of(given, keys.find(given.key));
    for (const auto& [name, given] : assignments) {
      if (names_only && name != "model.name" && name != "optimizer.name") continue;
      if (io::Key* key = keys.find(name)) {
        key->set(given.value, given.place, given.spelling);
        config.given.insert(name);
      } else {
        pass_over(name, given, keys, log);
      }
    }
  }
  config.model.name_is_given = config.given.contains("model.name");
}

}  // namespace

std::vector<Override> extract_overrides(std::vector<std::string>& arguments,
                                        const Registry& registry) {
  Config defaults{.registry = registry};
  const io::Keys keys = io::Keys::of(defaults);
  std::vector<Override> overrides;
  std::vector<std::string> rest;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    const size_t equals = word.find('=');
    if (!word.starts_with("--") || word.find('.') >= equals) {
      rest.push_back(word);
      continue;
    }
    std::string name = word.substr(0, equals).substr(2);
    std::ranges::replace(name, '-', '_');
    const std::string next = i + 1 < arguments.size() ? arguments[i + 1] : "--";
    const std::string leaf = io::leaf_of(name);
    const bool negated = leaf.starts_with("no_");
    const std::string plain = negated ? io::section_of(name) + "." + leaf.substr(3) : name;
    if (equals != std::string::npos) {
      overrides.push_back({.key = name, .value = word.substr(equals + 1)});
    } else if (is_boolean(keys, plain) &&
               (negated || value_of_word(next, false).get_if<bool>() == nullptr)) {
      overrides.push_back({.key = plain, .value = negated ? "false" : "true"});
    } else if (keys.find(name) == nullptr && find_ignored(name) == nullptr) {
      refuse_unknown(keys, name, kCommandLine);
    } else if (next.starts_with("--")) {
      throw InputError(word, " needs a value, as in ", word, "=VALUE");
    } else {
      overrides.push_back({.key = name, .value = arguments[++i]});
    }
  }
  arguments = std::move(rest);
  return overrides;
}

Config parse_config(std::string_view toml, const std::string& origin,
                    const std::vector<Override>& overrides, const Log& log,
                    const Registry& registry) {
  Config config{.registry = registry};
  assign(config, read_toml(toml, origin), overrides, log);
  return config;
}

std::string read_config_text(const io::Path& file) {
  io::refuse_url(file.native(), "the config");
  return io::read_text(file, int64_t{16} << 20, "a config");
}

Config load_config(const io::Path& file, const std::vector<Override>& overrides, const Log& log,
                   const Registry& registry) {
  return parse_config(read_config_text(file), file.string(), overrides, log, registry);
}

Config with_overrides(Config config, const std::vector<Override>& overrides, const Log& log) {
  if (!overrides.empty()) assign(config, {}, overrides, log);
  return config;
}

Config parse_saved_config(std::string_view toml, const std::string& origin,
                          const Registry& registry) {
  Assignments assignments = read_toml(toml, origin);
  Config config{.registry = registry};
  const io::Keys known = io::Keys::of(config);
  if (const auto name = assignments.find("model.name"); name != assignments.end()) {
    if (const auto* text = name->second.value.get_if<std::string>()) config.model.name = *text;
  }
  const bool has_family = config.chosen_family() != nullptr;
  // `Config::declare` makes keys of the name and the values that this puts into the config.
  for (const auto& [name, given] : assignments) {
    const auto* text = given.value.get_if<std::string>();
    if (name == "optimizer.name" && text != nullptr) config.optimizer.name = *text;
    const bool may_be_of_family = !has_family && io::section_of(name) == "model" &&
                                  models::family_may_redeclare(io::leaf_of(name));
    const bool is_foreign = (known.find(name) == nullptr || may_be_of_family) &&
                            find_ignored(name) == nullptr &&
                            given.value.get_if<io::List>() == nullptr;
    if (is_foreign && io::section_of(name) == "model")
      config.model.sizes[io::leaf_of(name)] = given.value;
    if (is_foreign && io::section_of(name) == "optimizer")
      config.optimizer.algorithm_keys[io::leaf_of(name)] = given.value;
  }
  const io::Values foreign_sizes = config.model.sizes;
  assign(config, std::move(assignments), {}, {});
  // A family that this program has may have lost a key since the config was saved.
  if (has_family) {
    for (const auto& [name, value] : foreign_sizes) config.model.sizes.erase(name);
  }
  return config;
}

}  // namespace meshtrain::job
