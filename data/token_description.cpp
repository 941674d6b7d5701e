#include "data/token_description.h"

#include "diagnostics/error.h"
#include "io/json.h"

namespace meshtrain::data {
namespace {

using io::Json;

Json or_null(std::optional<int64_t> number) { return number ? Json(*number) : Json(); }

std::optional<int64_t> number_in(const Json& object, const char* key) {
  const Json value = object.value(key, Json());
  return value.is_number_integer() ? std::optional(value.get<int64_t>()) : std::nullopt;
}

std::string text_in(const Json& object, const char* key) {
  const Json value = object.value(key, Json());
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace

io::Path TokenDescription::path_for(const io::Path& tokens) { return tokens.string() + ".json"; }
io::Path tokenizer_folder_for(const io::Path& tokens) { return tokens.string() + ".tokenizer"; }

std::optional<TokenDescription> TokenDescription::read(const io::Path& tokens) {
  const io::Path path = path_for(tokens);
  if (!std::filesystem::exists(path)) return std::nullopt;
  const Json json = io::parse_json_or_null(io::read_file(path));
  const std::string dtype = json.is_object() ? text_in(json, "dtype") : "";
  if (dtype != kUint16.name() && dtype != kUint32.name()) {
    throw InputError(path.string(), R"( must give "dtype" as "uint16" or "uint32". )",
                     "Mend it, or set training.token_dtype");
  }
  return TokenDescription{.type = dtype == kUint16.name() ? kUint16 : kUint32,
                          .tokens = number_in(json, "tokens"),
                          .counts = {.documents = number_in(json, "documents").value_or(0),
                                     .skipped = number_in(json, "skipped_documents").value_or(0),
                                     .first_skipped = text_in(json, "first_skipped")},
                          .tokenizer = text_in(json, "tokenizer"),
                          .vocab_size = number_in(json, "vocab_size").value_or(0),
                          .bos_id = number_in(json, "bos_id"),
                          .eos_id = number_in(json, "eos_id")};
}

void TokenDescription::write(const io::Path& tokens_path) const {
  nlohmann::ordered_json json{
      {"dtype", type.name()},          {"tokens", or_null(tokens)},
      {"documents", counts.documents}, {"skipped_documents", counts.skipped},
      {"tokenizer", tokenizer},        {"vocab_size", vocab_size},
      {"bos_id", or_null(bos_id)},     {"eos_id", or_null(eos_id)}};
  if (counts.skipped > 0) json["first_skipped"] = counts.first_skipped;
  io::replace_file(path_for(tokens_path),
                   json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::string TokenDescription::skipped_note() const {
  if (counts.skipped == 0) return "";
  return concat("skipped ", with_commas(counts.skipped), " bad document",
                counts.skipped == 1 ? ": " : "s. First, ", counts.first_skipped);
}

}  // namespace meshtrain::data
