#include "data/token_file.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "diagnostics/error.h"

namespace meshtrain::data {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class Id>
int64_t id_at(std::string_view bytes, int64_t index) {
  Id id = 0;
  std::memcpy(&id, bytes.data() + (index * sizeof(Id)), sizeof(Id));
  return id;
}

TokenWidth described_width(const io::Path& description) {
  const auto parsed = nlohmann::json::parse(io::read_file(description), nullptr, false);
  const nlohmann::json dtype = parsed.is_object() ? parsed.value("dtype", nlohmann::json()) : "";
  if (dtype == "uint16") return TokenWidth::kUint16;
  if (dtype == "uint32") return TokenWidth::kUint32;
  throw InputError(description.string(), R"( must give "dtype" as "uint16" or "uint32". )",
                   "Mend it, or set training.token_dtype");
}

/// Read as ids, these would train on noise, or fail far from the cause.
void refuse_other_formats(const io::Path& path, std::string_view bytes) {
  constexpr int64_t kLlmCMagics[] = {20240520, 20240801};
  std::string format;
  if (bytes.starts_with("\x93NUMPY")) format = "a NumPy array";
  if (bytes.size() >= 1024 && std::ranges::count(kLlmCMagics, id_at<uint32_t>(bytes, 0)) > 0) {
    format = "a token file with llm.c's header";
  }
  if (!format.empty()) {
    throw InputError(path.string(), " is ", format,
                     ". Write its ids as raw little-endian uint16 or uint32, with no header");
  }
}

}  // namespace

TokenFile::TokenFile(io::Path path, TokenWidth width, int64_t vocab_size)
    : path_(std::move(path)),
      file_(path_),
      vocab_size_(vocab_size),
      width_(width == TokenWidth::kAuto ? detect_width() : width) {
  refuse_other_formats(path_, file_.bytes());
  if (std::ssize(file_.bytes()) % bytes_per_id() != 0) {
    throw InputError(path_.string(), " has ", with_commas(std::ssize(file_.bytes())),
                     " bytes, which is not a whole number of uint", 8 * bytes_per_id(),
                     " ids. It may be cut short, or not be a token file");
  }
}

TokenWidth TokenFile::detect_width() const {
  if (const io::Path description = path_.string() + ".json"; std::filesystem::exists(description)) {
    return described_width(description);
  }
  const std::string_view bytes = file_.bytes();
  if (bytes.size() % 4 != 0) return TokenWidth::kUint16;
  // A few runs touch few pages, however large the file is.
  constexpr int64_t kRuns = 32;
  constexpr int64_t kRunLength = 1024;
  const int64_t count = std::ssize(bytes) / 4;
  int64_t fits = 0;
  std::vector<int64_t> misfits;
  for (int64_t run = 0; run < kRuns; ++run) {
    const int64_t begin = count * run / kRuns;
    for (int64_t i = begin; i < std::min(count * (run + 1) / kRuns, begin + kRunLength); ++i) {
      const int64_t id = id_at<uint32_t>(bytes, i);
      if (id >= vocab_size_) misfits.push_back(i);
      if (id < vocab_size_ && id != 0) ++fits;  // zeros look the same at both widths
    }
  }
  if (misfits.empty()) return TokenWidth::kUint32;
  // Pairs of uint16 ids hardly ever fit. If many do, these are uint32 ids with some bad ones, and
  // reading them as uint16 would put a zero after each token with no error.
  if (4 * fits > std::ssize(misfits)) {
    refuse_id(id_at<uint32_t>(bytes, misfits[0]), misfits[0], TokenWidth::kUint32);
  }
  return TokenWidth::kUint16;
}

void TokenFile::refuse_id(int64_t id, int64_t index, TokenWidth width) const {
  const auto bytes = static_cast<int64_t>(width);
  throw InputError(path_.string(), " holds the id ", id, " at token offset ", index, " (byte ",
                   index * bytes, ", read as uint", 8 * bytes, "), but model.vocab_size is ",
                   vocab_size_, ". Raise that, or set training.token_dtype");
}

void TokenFile::read(int64_t first, std::span<int64_t> into) const {
  if (first < 0 || first + std::ssize(into) > size()) {
    throw Error("tokens from ", first, " on were asked of ", path_.string(), ", which has ",
                size());
  }
  int64_t index = first;
  for (int64_t& id : into) {
    id = width_ == TokenWidth::kUint16 ? id_at<uint16_t>(file_.bytes(), index)
                                       : id_at<uint32_t>(file_.bytes(), index);
    if (id >= vocab_size_) refuse_id(id, index, width_);
    ++index;
  }
}

}  // namespace meshtrain::data
