#include "data/tokenize.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

namespace meshtrain::data {
namespace {

/// Copies of consecutive passages, which one thread tokenizes.
class Batch {
 public:
  void add(const Passage& passage) {
    text_.append(passage.context).append(passage.text);
    entries_.push_back({.context_size = passage.context.size(),
                        .size = passage.context.size() + passage.text.size(),
                        .ends_document = passage.ends_document});
  }

  [[nodiscard]] bool is_full() const {
    return text_.size() + (entries_.size() * sizeof(Entry)) >= kLargestPassage / 2;
  }

  /// Tokenizes the batch, and returns the ids as the bytes to append to the token file.
  [[nodiscard]] std::string ids(const Tokenizer& tokenizer, IdType type) const {
    std::string bytes;
    const auto append = [&](int64_t id) {
      bytes.append(reinterpret_cast<const char*>(&id), type.bytes);
    };
    std::string_view rest = text_;
    for (const Entry& entry : entries_) {
      if (const auto bos = tokenizer.bos_id(); bos && entry.context_size == 0) append(*bos);
      std::ranges::for_each(encode(tokenizer, rest.substr(0, entry.size), entry.context_size),
                            append);
      if (const auto eos = tokenizer.eos_id(); eos && entry.ends_document) append(*eos);
      rest.remove_prefix(entry.size);
    }
    return bytes;
  }

 private:
  struct Entry {
    size_t context_size;
    size_t size;
    bool ends_document;
  };

  /// Tokenizers treat the start of a text specially, such as by adding a space. So a passage that
  /// continues a document is encoded with its context in front, and the context's ids are dropped.
  static std::vector<int> encode(const Tokenizer& tokenizer, std::string_view text,
                                 size_t context_size) {
    std::vector<int> ids = tokenizer.encode(text);
    if (context_size == 0) return ids;
    const std::vector<int> context = tokenizer.encode(text.substr(0, context_size));
    const auto [in_context, in_ids] = std::ranges::mismatch(context, ids);
    if (in_context != context.end()) return tokenizer.encode(text.substr(context_size));
    ids.erase(ids.begin(), in_ids);
    return ids;
  }

  std::string text_;
  std::vector<Entry> entries_;
};

/// A thread pool with a FIFO queue. Tasks that have not started when it is destroyed are dropped.
class Workers {
 public:
  using Task = std::packaged_task<std::string()>;

  explicit Workers(int count) {
    for (int i = 0; i < count; ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  std::future<std::string> start(Task task) {
    const std::scoped_lock lock(mutex_);
    arrival_.notify_one();
    return tasks_.emplace_back(std::move(task)).get_future();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (arrival_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested()) {
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any arrival_;
  std::deque<Task> tasks_;
  std::vector<std::jthread> threads_;  // last, so that they are joined before the queue goes
};

}  // namespace

TokenDescription tokenize(const std::vector<io::Path>& files, const DocumentOptions& options,
                          const Tokenizer& tokenizer, int threads, const io::Path& output) {
  const IdType type = tokenizer.vocab_size() <= (1 << 16) ? kUint16 : kUint32;
  io::PendingFile file(output);
  Workers workers(threads);
  std::deque<std::future<std::string>> results;
  Batch batch;
  const auto submit_and_write_down_to = [&](int in_flight) {
    results.push_back(workers.start(
        Workers::Task([&, full = std::exchange(batch, {})] { return full.ids(tokenizer, type); })));
    for (; std::ssize(results) > in_flight; results.pop_front()) file.append(results.front().get());
  };
  const DocumentCounts counts =
      read_documents(files, options, "tokenizing", [&](const Passage& passage) {
        batch.add(passage);
        if (batch.is_full()) submit_and_write_down_to(3 * threads);
      });
  submit_and_write_down_to(0);

  const TokenDescription description{.type = type,
                                     .tokens = file.size() / type.bytes,
                                     .counts = counts,
                                     .tokenizer = tokenizer.kind(),
                                     .vocab_size = tokenizer.vocab_size(),
                                     .bos_id = tokenizer.bos_id(),
                                     .eos_id = tokenizer.eos_id()};
  // Remove the old sidecar first, so that a crash cannot leave it describing the new ids.
  std::filesystem::remove(TokenDescription::path_for(output));
  file.commit();
  description.write(output);
  return description;
}

}  // namespace meshtrain::data
