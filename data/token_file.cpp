#include "data/token_file.h"

#include <algorithm>

#include "data/token_description.h"
#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

int64_t id_at(std::string_view ids, int64_t index, IdType type) {
  uint64_t bits = 0;
  for (int64_t i = 0; i < type.bytes; ++i) {
    const int64_t byte = (index * type.bytes) + (type.big_endian ? i : type.bytes - 1 - i);
    bits = (bits << 8) | static_cast<unsigned char>(ids[byte]);
  }
  const int64_t unused = type.is_signed ? 64 - (8 * type.bytes) : 0;
  return static_cast<int64_t>(bits << unused) >> unused;
}

}  // namespace

TokenFile::TokenFile(const io::Path& path, std::optional<IdType> raw_type, int64_t vocab_size)
    : path_(file_with_ids(path)), file_(path_), vocab_size_(vocab_size) {
  const std::optional<TokenLayout> declared = declared_layout(path_, file_.bytes());
  layout_ =
      declared ? *declared : TokenLayout{.type = raw_type ? *raw_type : raw_type_by_description()};
  if (std::ssize(ids()) % type().bytes != 0) {
    throw InputError(path_.string(), " has ", with_commas(std::ssize(ids())),
                     " bytes, which is not a whole number of ", type().name(),
                     " ids. It may be cut short, or not be a token file");
  }
}

std::string TokenFile::format() const {
  return concat(type().name(), " ids", layout_.maker.empty() ? "" : " with " + layout_.maker);
}

IdType TokenFile::raw_type_by_description() const {
  const std::optional<TokenDescription> description = TokenDescription::read(path_);
  if (!description) return raw_type_by_content();
  const int64_t count = std::ssize(ids()) / description->type.bytes;
  if (const int64_t described = description->tokens.value_or(count); described != count) {
    throw InputError(path_.string(), " has ", with_commas(count), " tokens, but ",
                     TokenDescription::path_for(path_).string(), " gives ", with_commas(described),
                     ". It may be cut short. If you changed it on purpose, mend that description");
  }
  return description->type;
}

IdType TokenFile::raw_type_by_content() const {
  if (ids().size() % 4 != 0) return kUint16;
  // Sampling a few spans touches few pages, however large the file is.
  constexpr int64_t kRuns = 32;
  constexpr int64_t kRunLength = 1024;
  const int64_t count = std::ssize(ids()) / 4;
  int64_t fits = 0;
  std::vector<int64_t> misfits;
  for (int64_t run = 0; run < kRuns; ++run) {
    const int64_t begin = count * run / kRuns;
    for (int64_t i = begin; i < std::min(count * (run + 1) / kRuns, begin + kRunLength); ++i) {
      const int64_t id = id_at(ids(), i, kUint32);
      if (id >= vocab_size_) misfits.push_back(i);
      if (id < vocab_size_ && id != 0) ++fits;  // zeros look the same at both widths
    }
  }
  if (misfits.empty()) return kUint32;
  // Two uint16 ids read as one uint32 rarely fit the vocabulary. If many values fit, these are
  // uint32 ids with some bad ones, and reading them as uint16 would silently put a zero after each
  // token.
  if (4 * fits > std::ssize(misfits)) refuse_id(misfits[0], kUint32);
  return kUint16;
}

void TokenFile::refuse_id(int64_t index, IdType as) const {
  const int64_t id = id_at(ids(), index, as);
  const std::string advice = concat("but model.vocab_size is ", vocab_size_, ". Raise that",
                                    layout_.maker.empty() ? ", or set training.token_dtype" : "");
  throw InputError(path_.string(), " holds the id ", id, " at token offset ", index, " (byte ",
                   layout_.offset + (index * as.bytes), ", read as ", as.name(), "), ",
                   id < 0 ? "but no token's id is negative" : advice);
}

void TokenFile::read(int64_t first, std::span<int64_t> into) const {
  if (first < 0 || first + std::ssize(into) > size()) {
    throw Error("tokens from ", first, " on were asked of ", path_.string(), ", which has ",
                size());
  }
  const std::string_view all = ids();
  int64_t index = first;
  for (int64_t& id : into) {
    id = id_at(all, index, type());
    if (id < 0 || id >= vocab_size_) refuse_id(index, type());
    ++index;
  }
}

}  // namespace meshtrain::data
