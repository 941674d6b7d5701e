#include "checkpoint/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <ranges>
#include <set>

#include "checkpoint/detail/tensor_bytes.h"
#include "diagnostics/error.h"
#include "io/json.h"

namespace meshtrain::checkpoint {
namespace {

namespace fs = std::filesystem;
using io::Json;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr int64_t kLargestHeader = 100'000'000;  // The format's reference reader has this limit.

struct Dtype {
  std::string_view name;
  c10::ScalarType type;
};
constexpr std::array<Dtype, 5> kDtypes{{{"F32", c10::kFloat},
                                        {"BF16", c10::kBFloat16},
                                        {"F16", c10::kHalf},
                                        {"F8_E4M3", c10::kFloat8_e4m3fn},
                                        {"U8", c10::kByte}}};

std::string_view stored_name_of(c10::ScalarType type) {
  return std::ranges::find(kDtypes, type, &Dtype::type)->name;
}

std::map<std::string, io::Path> read_weight_map(const io::Path& index) {
  const std::string text = io::read_text(index, kLargestHeader, "a safetensors index");
  std::map<std::string, io::Path> files;
  try {
    const Json parsed = io::parse_json(text);
    for (const auto& [tensor, entry] : parsed.at("weight_map").items()) {
      const std::string name = entry;
      if (!io::is_plain_name(name)) throw Error(entry.dump(), " is not a file beside it");
      files[tensor] = index.parent_path() / name;
    }
  } catch (const std::exception& error) {
    throw InputError(index.string(), " is not a safetensors index: ", error.what());
  }
  return files;
}

/// Returns the weights' files in a folder that has no index.
std::set<io::Path> files_of(const io::Path& folder) {
  if (fs::exists(folder / kSingleFile)) return {folder / kSingleFile};
  std::set<io::Path> files;
  std::set<io::Path> in_other_formats;
  std::error_code not_a_folder;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, not_a_folder)) {
    const io::Path& path = entry.path();
    if (path.extension() == ".safetensors") files.insert(path);
    if (io::has_extension(path, {".pt", ".pth", ".ckpt", ".gguf", ".msgpack"}) ||
        path.filename().string().starts_with("pytorch_model")) {
      in_other_formats.insert(path);
    }
  }
  if (!files.empty()) return files;
  if (in_other_formats.empty())
    throw InputError(folder.string(), " is not a folder with .safetensors files");
  // A trainer's optimizer.pt lies beside the weights, and would sort first.
  const auto weights = in_other_formats.lower_bound(folder / "pytorch_model");
  throw InputError(
      (weights != in_other_formats.end() ? weights : in_other_formats.begin())->string(),
      " is not read: meshtrain takes weights only from .safetensors files. Convert them with "
      "`transformers`: AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(FOLDER)");
}

c10::ScalarType dtype_of(const TensorToWrite& tensor, c10::ScalarType dtype) {
  return tensor.dtype.value_or(dtype);
}

void write_file(io::PendingFile& file, std::vector<TensorToWrite> tensors, c10::ScalarType dtype) {
  // The wider ones go first, so that each tensor is aligned.
  std::ranges::stable_partition(
      tensors, [&](const TensorToWrite& tensor) { return dtype_of(tensor, dtype) == c10::kFloat; });
  Json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const TensorToWrite& tensor : tensors) {
    const int64_t end = offset + tensor_bytes(tensor.shape, dtype_of(tensor, dtype)).value_or(0);
    header[tensor.name] = {{"dtype", stored_name_of(dtype_of(tensor, dtype))},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  file.append({reinterpret_cast<const char*>(&length), sizeof(length)});
  file.append(text);
  for (const TensorToWrite& tensor : tensors) {
    const at::Tensor values = tensor.values().to(dtype_of(tensor, dtype)).contiguous();
    TORCH_CHECK(values.sizes() == tensor.shape, tensor.name, " has the wrong shape");
    file.append({static_cast<const char*>(values.data_ptr()), values.nbytes()});
  }
  file.finish();
}

}  // namespace

StoredTypes plain_types() { return {c10::kFloat, c10::kBFloat16, c10::kHalf}; }

SafetensorsReader::SafetensorsReader(io::Path folder) : folder_(std::move(folder)) {
  std::set<io::Path> files;
  if (!fs::exists(folder_ / kSingleFile) && fs::exists(folder_ / kIndexFile)) {
    weight_map_ = read_weight_map(folder_ / kIndexFile);
    for (const auto& [tensor, file] : weight_map_) files.insert(file);
  } else {
    files = files_of(folder_);
  }
  for (const io::Path& file : files) read_header(file);
}

void SafetensorsReader::read_header(const io::Path& path) {
  const io::File file = io::File::open(path);
  const int64_t size = file.size();
  int64_t length = 0;
  file.read(0, &length, sizeof(length));
  if (length < 0 || length > std::min(kLargestHeader, size - 8)) {
    throw InputError(path.string(), " is not a safetensors file, or is cut short",
                     size < 1024 ? ". If it came from git, run `git lfs pull`" : "");
  }
  const int64_t data = 8 + length;
  const std::string text = file.read(8, length);
  try {
    const Json header = io::parse_json(text);
    for (const auto& [name, entry] : header.items()) {
      const auto listed = weight_map_.find(name);
      if (name == "__metadata__" || (listed != weight_map_.end() && listed->second != path))
        continue;
      if (has(name)) {
        throw InputError(name, " is in both ", entries_.at(name).file.string(), " and ",
                         path.string(), ", and no weight_map in ", kIndexFile,
                         " says which counts. Move the file that is not the model's away");
      }
      const std::vector<int64_t> range = io::whole_numbers(entry.at("data_offsets"));
      if (range.size() != 2 || range[0] < 0 || range[0] > range[1]) {
        throw Error("the data_offsets of ", name, " are impossible");
      }
      if (range[1] > size - data) {
        throw InputError(path.string(), " is cut short: ", name, " lies beyond its end");
      }
      entries_[name] = {.file = path,
                        .dtype = entry.at("dtype"),
                        .shape = io::whole_numbers(entry.at("shape")),
                        .begin = data + range[0],
                        .end = data + range[1]};
    }
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError(path.string(), " has a malformed header: ", error.what());
  }
}

std::vector<std::string> SafetensorsReader::names() const {
  const auto all = std::views::keys(entries_);
  return {all.begin(), all.end()};
}

bool SafetensorsReader::has_type(const std::string& name, const StoredTypes& types) const {
  return std::ranges::count(types, std::string_view(entries_.at(name).dtype), stored_name_of) > 0;
}

void SafetensorsReader::expect(const std::string& name, const parallel::Shape& shape,
                               const StoredTypes& types) const {
  if (!has(name) && weight_map_.contains(name)) {
    throw InputError(weight_map_.at(name).string(), " has no tensor ", name,
                     ", although the weight_map of ", kIndexFile, " says so");
  }
  if (!has(name)) throw InputError(folder_.string(), " has no tensor ", name);
  const Entry& entry = entries_.at(name);
  const std::string where = concat(name, " in ", entry.file.string());
  if (entry.shape != shape) {
    throw InputError(where, " is [", join(entry.shape), "], but the model needs [", join(shape),
                     "]");
  }
  if (!has_type(name, types)) {
    std::vector<std::string> taken;
    for (const c10::ScalarType type : types) taken.emplace_back(stored_name_of(type));
    throw InputError(where, " is ", entry.dtype, "; it must be ", join(taken, " or "));
  }
  const auto* dtype = std::ranges::find(kDtypes, entry.dtype, &Dtype::name);
  if (tensor_bytes(shape, dtype->type) != entry.end - entry.begin) {
    throw InputError(where, " has ", entry.end - entry.begin,
                     " bytes, which does not fit its shape");
  }
}

at::Tensor SafetensorsReader::read_rows(const std::string& name, int64_t first, int64_t count,
                                        const StoredTypes& types) const {
  const Entry& entry = entries_.at(name);
  expect(name, entry.shape, types);
  parallel::Shape shape = entry.shape;
  TORCH_CHECK(first >= 0 && first + count <= shape.at(0), name, " has no such rows");
  const int64_t row_bytes = (entry.end - entry.begin) / std::max<int64_t>(shape[0], 1);
  shape[0] = count;
  at::Tensor rows = at::empty(shape, std::ranges::find(kDtypes, entry.dtype, &Dtype::name)->type);
  io::File::open(entry.file)
      .read(entry.begin + (first * row_bytes), rows.data_ptr(), count * row_bytes);
  return rows;
}

at::Tensor SafetensorsReader::read_whole(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  if (!entry.shape.empty()) return read_rows(name, 0, entry.shape[0]);
  expect(name, {});
  at::Tensor scalar = at::empty({}, std::ranges::find(kDtypes, entry.dtype, &Dtype::name)->type);
  io::File::open(entry.file).read(entry.begin, scalar.data_ptr(), entry.end - entry.begin);
  return scalar;
}

bool is_safetensors_name(const std::string& name) {
  return name == kIndexFile ||
         !first_match(name, R"(^model(-\d{5}-of-\d{5})?\.safetensors$)").empty();
}

void write_safetensors(const io::Path& folder, const std::vector<TensorToWrite>& tensors,
                       c10::ScalarType dtype, int64_t shard_bytes, io::Outputs& outputs) {
  std::vector<std::vector<TensorToWrite>> shards;
  int64_t total = 0;
  int64_t room = 0;
  for (const TensorToWrite& tensor : tensors) {
    const int64_t bytes = tensor_bytes(tensor.shape, dtype_of(tensor, dtype)).value_or(0);
    if (shards.empty() || bytes > room) {
      shards.emplace_back();
      room = shard_bytes;
    }
    shards.back().push_back(tensor);
    room -= bytes;
    total += bytes;
  }
  if (shards.size() == 1) {
    write_file(outputs.add(folder / kSingleFile), tensors, dtype);
    return;
  }
  outputs.clear(folder / kSingleFile);
  Json index{{"metadata", {{"total_size", total}}}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = concat("model-", std::setfill('0'), std::setw(5), i + 1, "-of-",
                                    std::setw(5), shards.size(), ".safetensors");
    write_file(outputs.add(folder / name), shards[i], dtype);
    for (const TensorToWrite& tensor : shards[i]) index["weight_map"][tensor.name] = name;
  }
  outputs.add(folder / kIndexFile, index.dump(2) + "\n");
}

}  // namespace meshtrain::checkpoint
