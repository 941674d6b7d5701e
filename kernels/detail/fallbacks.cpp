#include "kernels/detail/fallbacks.h"

#include <mutex>
#include <set>
#include <utility>

namespace meshtrain::kernels {
namespace {

struct Record {
  static Record& get() {
    static Record record;
    return record;
  }

  std::mutex mutex;
  std::set<std::string, std::less<>> texts;
};

}  // namespace

void note_fallback(std::string_view text) {
  Record& record = Record::get();
  const std::scoped_lock lock(record.mutex);
  if (!record.texts.contains(text)) record.texts.emplace(text);
}

std::vector<std::string> take_fallbacks() {
  Record& record = Record::get();
  const std::scoped_lock lock(record.mutex);
  const auto texts = std::exchange(record.texts, {});
  return {texts.begin(), texts.end()};
}

}  // namespace meshtrain::kernels
