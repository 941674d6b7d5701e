#include "report/tensorboard.h"

#include <bit>

#include "diagnostics/text.h"

// Five fields of tensorflow.Event do not warrant protobuf's compiler, so they are encoded here.
namespace meshtrain::report {
namespace {

constexpr const char* kEventFilePrefix = "events.out.tfevents.";

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, WireType type, const std::string& payload) {
  return varint((number << 3) | type) + (type == kBytes ? varint(payload.size()) : "") + payload;
}

uint32_t crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1U) * 0x82F63B78U);
  }
  return ~crc;
}

std::string with_checksum(const std::string& bytes) {
  return bytes + raw<uint32_t>(std::rotr(crc32c(bytes), 15) + 0xA282EAD8U);
}

class TensorBoardSink final : public Sink {
 public:
  TensorBoardSink(const io::Path& file, int64_t first_step) : file_(io::File::create(file)) {
    write_event(0, field(3, kBytes, "brain.Event:2"));                        // file_version
    write_event(first_step, field(7, kBytes, field(1, kVarint, varint(1))));  // session_log: START
  }

  void write(int64_t step, const Row& row) override {
    std::string summary;
    for (const auto& [name, value] : row) {
      if (name == kTimestampField) continue;                     // Each event has a time already.
      if (std::holds_alternative<std::string>(value)) continue;  // A scalar cannot be text.
      const auto* whole = std::get_if<int64_t>(&value);
      const double number =
          whole != nullptr ? static_cast<double>(*whole) : std::get<double>(value);
      summary += field(
          1, kBytes, field(1, kBytes, name) + field(2, kFixed32, raw(static_cast<float>(number))));
    }
    write_event(step, field(5, kBytes, summary));
  }

 private:
  void write_event(int64_t step, const std::string& fields) {
    const std::string event =
        field(1, kFixed64, raw(seconds_since_1970())) + field(2, kVarint, varint(step)) + fields;
    const std::string record = with_checksum(raw<uint64_t>(event.size())) + with_checksum(event);
    file_.write(size_, record);
    size_ += std::ssize(record);
  }

  io::File file_;
  int64_t size_ = 0;
};

}  // namespace

std::vector<io::Path> event_files_in(const io::Path& folder) {
  std::vector<io::Path> files;
  if (!std::filesystem::is_directory(folder)) return files;
  for (const io::Path& file : std::filesystem::directory_iterator(folder)) {
    if (file.filename().string().starts_with(kEventFilePrefix)) files.push_back(file);
  }
  return files;
}

void move_event_files(const io::Path& from, const io::Path& to) {
  for (const io::Path& file : event_files_in(from)) {
    io::make_folder(to);
    std::filesystem::rename(file, to / file.filename());
  }
}

std::unique_ptr<Sink> tensorboard_sink(const io::Path& folder, int64_t last_step) {
  io::make_folder(folder);
  // TensorBoard reads a folder's files in the order of their names.
  const std::string name = concat(kEventFilePrefix, fixed(seconds_since_1970(), 6), ".meshtrain");
  return std::make_unique<TensorBoardSink>(folder / name, last_step + 1);
}

}  // namespace meshtrain::report
