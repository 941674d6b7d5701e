#pragma once

#include "data/tokenizers/tokenizer.h"

// GPT-2's pair of files. They hold only a BPE model, and the class of `transformers` that the
// config names supplies the other steps.
namespace meshtrain::data {

/// The regex with which Qwen2Tokenizer splits a text.
constexpr const char* kQwenWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
/// That of Qwen3_5Tokenizer keeps a combining mark with its letter.
constexpr const char* kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Whether the pair is there, and no file that comes before it.
bool is_vocab_and_merges(const TokenizerFiles& files);
/// If the files name no class, names the one that AutoTokenizer takes from a model's config.json.
void take_class_from_model(std::string_view model_config, TokenizerFiles& files);
/// Returns the same tokenizer as a tokenizer.json. Throws UnsupportedTokenizer for a class whose
/// steps are not known, and for a file that is not valid.
std::string vocab_and_merges_as_json(const TokenizerFiles& files, const std::string& origin,
                                     std::vector<std::string>& disagreements);

}  // namespace meshtrain::data
