#include "data/tokenizers/tokenizer.h"

#include <algorithm>
#include <array>

#include "io/json.h"

namespace meshtrain::data {
namespace {

namespace fs = std::filesystem;
using io::Json;

constexpr std::array kFileNames{kSentencePieceModel,
                                kTokenizerJson,
                                "tokenizer_config.json",
                                "special_tokens_map.json",
                                "added_tokens.json",
                                "vocab.json",
                                "merges.txt",
                                "chat_template.jinja",
                                "generation_config.json"};

bool looks_like_json(std::string_view contents) {
  contents = io::without_byte_order_mark(contents);
  const size_t first = contents.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && contents[first] == '{';
}

}  // namespace

TokenizerFiles read_tokenizer_files(const io::Path& path) {
  if (fs::is_directory(path)) {
    TokenizerFiles files;
    for (const char* name : kFileNames) {
      if (fs::exists(path / name)) files[name] = io::read_file(path / name);
    }
    // Settings for generation go with a tokenizer, but are not one.
    if (files.size() == 1) files.erase("generation_config.json");
    return files;
  }
  const std::string contents = io::read_file(path);
  if (path.filename() == kTokenizerJson) {
    TokenizerFiles files = read_tokenizer_files(fs::absolute(path).parent_path());
    files.erase(kSentencePieceModel);
    return files;
  }
  const bool is_json = io::has_extension(path, {".json"}) || looks_like_json(contents);
  return {{is_json ? kTokenizerJson : kSentencePieceModel, contents}};
}

void remove_other_tokenizer_files(const TokenizerFiles& files, const io::Path& folder) {
  for (const char* name : kFileNames) {
    if (!files.contains(name)) fs::remove(folder / name);
  }
}

void write_tokenizer_files(const TokenizerFiles& files, const io::Path& folder) {
  io::make_folder(folder);
  remove_other_tokenizer_files(files, folder);
  for (const auto& [name, contents] : files) io::replace_file(folder / name, contents);
}

TokenizerFiles with_tokenizer_class(TokenizerFiles files, std::optional<int64_t> eos_id) {
  constexpr const char* kSettings = "tokenizer_config.json";
  if (!files.contains(kTokenizerJson) || files.contains(kSentencePieceModel)) return files;
  Json settings =
      files.contains(kSettings) ? io::parse_json_or_null(files.at(kSettings)) : Json::object();
  if (!settings.is_object() || settings.contains("tokenizer_class")) return files;
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  Json tokenizer = io::parse_json_or_null(files.at(kTokenizerJson));
  for (Json& token : tokenizer["added_tokens"]) {
    if (token["id"] == eos_id.value_or(-1)) settings.emplace("eos_token", token["content"]);
  }
  files[kSettings] = settings.dump(2);
  return files;
}

bool same_tokenizer(const TokenizerFiles& first, const TokenizerFiles& second) {
  return std::ranges::any_of(
      std::array{kSentencePieceModel, kTokenizerJson}, [&](const char* name) {
        return first.contains(name) && second.contains(name) && first.at(name) == second.at(name);
      });
}

}  // namespace meshtrain::data
