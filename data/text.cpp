#include "data/text.h"

#include <algorithm>

#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

/// Longer documents are tokenized in pieces, which bounds the tokenizer's memory.
constexpr size_t kPieceBytes = size_t{4} << 20;

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

/// The length of the character that `text` starts with, or 0 if it is malformed.
size_t character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  if (text.size() < length || !std::ranges::all_of(text.substr(1, length - 1), is_continuation)) {
    return 0;
  }
  const auto second = static_cast<unsigned char>(text[1]);
  const bool overlong = (lead == 0xE0 && second < 0xA0) || (lead == 0xF0 && second < 0x90);
  const bool no_character = (lead == 0xED && second > 0x9F) || (lead == 0xF4 && second > 0x8F);
  return overlong || no_character ? 0 : length;
}

/// Ends at a line's end if it can, and never inside a character.
std::string_view first_piece(std::string_view text) {
  if (text.size() <= kPieceBytes) return text;
  if (const size_t line = text.rfind('\n', kPieceBytes); line != std::string_view::npos) {
    return text.substr(0, line + 1);
  }
  size_t end = kPieceBytes;
  while (end > kPieceBytes - 3 && is_continuation(text[end])) --end;
  return text.substr(0, end);
}

[[noreturn]] void refuse_encoding(const io::Path& path, std::string_view file, size_t offset) {
  throw InputError(path.string(), " is not UTF-8 at byte ", offset, " (line ",
                   1 + std::ranges::count(file.substr(0, offset), '\n'),
                   "). Save text as UTF-8; a file of token ids needs the ending .bin");
}

/// Small ids, and UTF-16 without a mark, are valid UTF-8 in which every other byte is zero.
void refuse_binary(const io::Path& path, std::string_view file) {
  const std::string_view start = file.substr(0, 4096);
  if (std::ranges::count(start, '\0') <= std::ssize(start) / 4) return;
  throw InputError(path.string(),
                   " is full of zero bytes, so it is not UTF-8 text. Save text as "
                   "UTF-8; a file of token ids needs the ending .bin");
}

template <class Id>
void append_as(io::PendingFile& output, const std::vector<int>& ids) {
  const std::vector<Id> narrow(ids.begin(), ids.end());
  output.append({reinterpret_cast<const char*>(narrow.data()), narrow.size() * sizeof(Id)});
}

}  // namespace

size_t valid_utf8_length(std::string_view text) {
  size_t offset = 0;
  while (offset < text.size()) {
    const size_t length = character_length(text.substr(offset));
    if (length == 0) break;
    offset += length;
  }
  return offset;
}

TokenWidth width_for(const Tokenizer& tokenizer) {
  return tokenizer.vocab_size() <= (1 << 16) ? TokenWidth::kUint16 : TokenWidth::kUint32;
}

void tokenize_text_file(const io::Path& input, const Tokenizer& tokenizer, const io::Path& output) {
  const io::MappedFile file(input);
  io::refuse_utf16(file.bytes(), input.string());
  refuse_binary(input, file.bytes());
  io::PendingFile tokens(output);
  const auto append =
      width_for(tokenizer) == TokenWidth::kUint16 ? append_as<uint16_t> : append_as<uint32_t>;
  if (const auto bos = tokenizer.bos_id()) append(tokens, {static_cast<int>(*bos)});
  for (std::string_view rest = io::without_byte_order_mark(file.bytes()); !rest.empty();) {
    const std::string_view piece = first_piece(rest);
    if (const size_t valid = valid_utf8_length(piece); valid < piece.size()) {
      refuse_encoding(input, file.bytes(), file.bytes().size() - rest.size() + valid);
    }
    append(tokens, tokenizer.encode(piece));
    rest.remove_prefix(piece.size());
  }
  if (const auto eos = tokenizer.eos_id()) append(tokens, {static_cast<int>(*eos)});
  tokens.commit();
}

}  // namespace meshtrain::data
