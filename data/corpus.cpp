#include "data/corpus.h"

#include <algorithm>
#include <limits>

#include "data/text.h"
#include "diagnostics/error.h"
#include "io/hash.h"

namespace meshtrain::data {
namespace {

bool has_extension(const io::Path& path, std::initializer_list<const char*> extensions) {
  return std::ranges::count(extensions, lowercase(path.extension().string())) > 0;
}

/// Small files are known by their contents. Large ones would take too long to read at each start.
std::string cache_key(const CorpusSettings& settings) {
  constexpr size_t kHashedBytes = size_t{64} << 20;
  const io::MappedFile text(settings.path);
  uint64_t key = io::hash(text.bytes().substr(0, kHashedBytes), text.bytes().size());
  if (text.bytes().size() > kHashedBytes) {
    const auto changed = std::filesystem::last_write_time(settings.path).time_since_epoch();
    key = io::hash(concat(std::filesystem::canonical(settings.path), changed.count()), key);
  }
  for (const auto& [name, contents] : settings.tokenizer) key = io::hash(contents, key);
  return io::to_hex(key);
}

io::Path tokenize_once(const CorpusSettings& settings, const Tokenizer& tokenizer) {
  io::Path cached = settings.cache_folder / (cache_key(settings) + ".bin");
  if (std::filesystem::exists(cached)) return cached;
  io::make_folder(settings.cache_folder);
  // Without locks several processes do the same work, and each publishes the same whole file.
  const io::File turn = io::File::update(settings.cache_folder / "lock");
  if (turn.lock(std::numeric_limits<double>::infinity()) && !std::filesystem::exists(cached)) {
    tokenize_text_file(settings.path, tokenizer, cached);
  }
  return cached;
}

}  // namespace

bool is_token_file(const io::Path& path) { return has_extension(path, {".bin", ".npy"}); }

TokenFile Corpus::open(const CorpusSettings& settings) {
  const std::string name = settings.path.string();
  if (std::filesystem::is_directory(settings.path) ||
      has_extension(settings.path, {".jsonl", ".ndjson", ".parquet", ".gz", ".zst", ".idx"})) {
    throw InputError(name, " cannot be trained on as it is. training.dataset_path takes one file: ",
                     "plain UTF-8 text, or raw token ids in a .bin");
  }
  if (is_token_file(settings.path)) {
    TokenFile file(settings.path, settings.width, settings.vocab_size);
    format_ = file.width() == TokenWidth::kUint16 ? "uint16 ids" : "uint32 ids";
    return file;
  }
  const auto tokenizer = Tokenizer::load(settings.tokenizer, settings.tokenizer_origin);
  if (!tokenizer) {
    throw InputError(settings.tokenizer_origin, " has no sentencepiece model to tokenize ", name,
                     " with. Name one in model.tokenizer_path, or train on a .bin of token ids");
  }
  if (tokenizer->vocab_size() > settings.vocab_size) {
    throw InputError("model.vocab_size is ", settings.vocab_size, ", but ",
                     settings.tokenizer_origin, " has ", tokenizer->vocab_size(),
                     " tokens. It must be at least that");
  }
  format_ = "text as " + tokenizer->kind();
  return {tokenize_once(settings, *tokenizer), width_for(*tokenizer), settings.vocab_size};
}

Corpus::Corpus(const CorpusSettings& settings)
    : file_(open(settings)), seq_len_(settings.seq_len), order_(samples(), settings.shuffle_seed) {
  if (samples() < 1) {
    throw InputError(settings.path.string(), " has ", tokens(), " tokens, and one sample needs ",
                     seq_len_ + 1, ". Use more data, or lower training.seq_len");
  }
}

void Corpus::read(int64_t position, std::span<int64_t> into) const {
  file_.read(order_.sample_at(position) * seq_len_, into);
}

}  // namespace meshtrain::data
