#include "job/secrets.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace meshtrain::job {
namespace {

constexpr std::string_view kHidden = "***";
constexpr const char* kWordEnds = " \t\r\n";

/// Whether a key, a variable or a word of a text announces a credential.
bool names_secret(std::string_view name) {
  constexpr std::array kEndings{"token",  "password",   "passwd",     "secret",
                                "apikey", "api_key",    "api-key",    "access_key",
                                "bearer", "secret_key", "credentials"};
  const std::string plain = lowercase(name);
  return std::ranges::any_of(kEndings, [&](const char* end) { return plain.ends_with(end); });
}

/// Hides the user, the password, the query and the fragment of an address without its scheme.
std::string without_address_secrets(std::string address) {
  // The last @ counts, since people leave a password's own signs unescaped.
  const size_t at = address.rfind('@');
  const size_t query = address.find_first_of("?#");
  if (at != std::string::npos && query < at) return std::string(kHidden);
  if (query != std::string::npos) address.replace(query + 1, std::string::npos, kHidden);
  return at == std::string::npos ? address : concat(kHidden, address.substr(at));
}

/// A URL ends at a space, unless the text is the value of a key that takes an address. That need
/// not even have a scheme.
std::string without_url_secrets(const std::string& text, const std::string& key) {
  const bool is_address = key.ends_with("uri") || key.ends_with("url");
  if (is_address && text.find("://") == std::string::npos) return without_address_secrets(text);
  std::string safe;
  size_t done = 0;
  for (size_t scheme = 0; (scheme = text.find("://", done)) != std::string::npos;) {
    const size_t begin = scheme + 3;
    const size_t end =
        is_address ? text.size() : std::min(text.find_first_of(kWordEnds, begin), text.size());
    safe += text.substr(done, begin - done);
    safe += without_address_secrets(text.substr(begin, end - begin));
    done = end;
  }
  return safe + text.substr(done);
}

/// Whether the word holds a long key with the prefix of Hugging Face, GitHub, OpenAI or AWS.
bool holds_known_key(const std::string& word) {
  constexpr std::array<std::string_view, 6> kPrefixes{"hf_", "ghp_",     "github_pat_",
                                                      "sk-", "sk-proj-", "AKIA"};
  constexpr ptrdiff_t kFewestSigns = 16;
  const auto is_sign = [](unsigned char sign) { return std::isalnum(sign) != 0; };
  return std::ranges::any_of(kPrefixes, [&](std::string_view prefix) {
    const size_t at = word.find(prefix);
    if (at == std::string::npos || (at > 0 && is_sign(word[at - 1]))) return false;
    const std::string_view rest = std::string_view(word).substr(at + prefix.size());
    return std::ranges::find_if_not(rest, is_sign) - rest.begin() >= kFewestSigns;
  });
}

/// Hides known keys, and the values in "token=VALUE", "password: VALUE" and "Bearer VALUE".
std::string without_named_secrets(const std::string& text) {
  std::string safe;
  bool is_announced = false;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = std::min(text.find_first_of(kWordEnds, begin), text.size());
    const std::string word = text.substr(begin, end - begin);
    size_t sign = word.find_first_of("=:");
    while (sign != std::string::npos && !names_secret(word.substr(0, sign)))
      sign = word.find_first_of("=:", sign + 1);
    if (!word.empty() && (is_announced || holds_known_key(word))) {
      safe += kHidden;
    } else if (sign != std::string::npos && sign + 1 < word.size()) {
      safe += concat(word.substr(0, sign + 1), kHidden);
    } else {
      safe += word;
    }
    if (!word.empty()) is_announced = sign == word.size() - 1 || lowercase(word) == "bearer";
    safe += text.substr(end, 1);
    begin = end + 1;
  }
  return safe;
}

/// A script may expand a variable such as HF_TOKEN into any argument.
std::string without_secret_variables(std::string text) {
  constexpr size_t kShortestSecret = 8;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    const size_t equals = variable.find('=');
    if (equals == std::string::npos || !names_secret(variable.substr(0, equals))) continue;
    const std::string value = variable.substr(equals + 1);
    if (value.size() >= kShortestSecret) text = replaced(text, value, kHidden);
  }
  return text;
}

std::string free_text_without_secrets(const std::string& text, const std::string& key) {
  return without_named_secrets(without_url_secrets(without_secret_variables(text), key));
}

}  // namespace

// A flag that a later one overrides has passed no check, so any word may hold anything.
std::vector<std::string> without_secrets(const std::vector<std::string>& command) {
  std::vector<std::string> words;
  std::string flag_before;
  for (const std::string& word : command) {
    const bool is_flag = word.starts_with("--");
    const size_t value = is_flag ? word.find('=') + 1 : 0;
    const std::string key = is_flag ? word.substr(0, word.find('=')) : flag_before;
    flag_before = is_flag && value == 0 ? word : "";
    if (!flag_before.empty()) {
      words.push_back(word);
    } else if (names_secret(key)) {
      words.push_back(concat(word.substr(0, value), kHidden));
    } else {
      words.push_back(word.substr(0, value) + free_text_without_secrets(word.substr(value), key));
    }
  }
  return words;
}

Config without_secrets(Config config) {
  for (io::Key& key : io::Keys::of(config)) {
    const io::Value value = key.get();
    const auto* text = value.get_if<std::string>();
    if (text == nullptr || text->empty() || !key.choices.empty()) continue;
    const bool is_free_text =
        key.name == "job.description" || key.name.starts_with("metrics.mlflow");
    std::string safe = is_free_text ? free_text_without_secrets(*text, key.name)
                                    : without_url_secrets(*text, key.name);
    if (names_secret(key.name)) safe = kHidden;
    if (safe != *text) key.set(safe, "the config");
  }
  return config;
}

}  // namespace meshtrain::job
