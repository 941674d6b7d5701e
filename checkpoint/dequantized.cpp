#include "checkpoint/dequantized.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <ranges>

#include "diagnostics/error.h"

namespace meshtrain::checkpoint {
namespace {

constexpr const char* kFp8Factors = "_scale_inv";
constexpr const char* kMxValues = "_blocks";
constexpr const char* kMxExponents = "_scales";
constexpr int64_t kMxGroup = 32;

StoredTypes fp8_types() { return {c10::kFloat8_e4m3fn}; }

std::string without_ending(const std::string& name, std::string_view ending) {
  return name.substr(0, name.size() - ending.size());
}

/// Returns the two 4-bit floats of each byte, the lower bits first, as [256, 2].
at::Tensor fp4_pairs() {
  constexpr std::array kMagnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  const auto decoded = [&](unsigned bits) {
    return (bits & 8U) == 0 ? kMagnitudes.at(bits & 7U) : -kMagnitudes.at(bits & 7U);
  };
  const at::Tensor pairs = at::empty({256, 2}, at::kFloat);
  auto entries = pairs.accessor<float, 2>();
  for (unsigned byte = 0; byte < 256; ++byte) {
    entries[byte][0] = decoded(byte);
    entries[byte][1] = decoded(byte >> 4U);
  }
  return pairs;
}

}  // namespace

DequantizedReader::DequantizedReader(io::Path folder, models::HfQuantization quantization)
    : folder_(std::move(folder)), files_(folder_), quantization_(quantization) {
  for (const std::string& name : files_.names()) formats_[name] = Format::kPlain;
  if (quantization_.format == Format::kFp8) find_fp8_tensors();
  if (quantization_.format == Format::kMxfp4) find_mxfp4_tensors();
}

void DequantizedReader::find_fp8_tensors() {
  for (const std::string& name : files_.names()) {
    // Training does not round activations, so it has no use for their factors.
    if (name.ends_with("activation_scale")) formats_.erase(name);
    if (files_.has_type(name, fp8_types()) && !files_.has(name + kFp8Factors)) {
      throw InputError(folder_.string(), " has ", name, " in FP8, but not its factors, ", name,
                       kFp8Factors, ". Get the folder again");
    }
    if (!name.ends_with(kFp8Factors)) continue;
    const std::string values = without_ending(name, kFp8Factors);
    if (!files_.has(values) || !files_.has_type(values, fp8_types())) {
      throw InputError(folder_.string(), " has a \"quantization_config\" and the factors ", name,
                       ", but no ", values, " in F8_E4M3. If the weights were converted to ",
                       "bfloat16 with their factors, remove the factors");
    }
    formats_.erase(name);
    formats_[values] = Format::kFp8;
  }
}

void DequantizedReader::find_mxfp4_tensors() {
  for (const std::string& name : files_.names()) {
    if (!name.ends_with(kMxValues)) continue;
    const std::string plain = without_ending(name, kMxValues);
    if (files_.has(plain)) {
      throw InputError(folder_.string(), " has both ", plain, " and ", name,
                       ". Remove the one that is not the model's");
    }
    if (!files_.has(plain + kMxExponents)) {
      throw InputError(folder_.string(), " has ", name, " in MXFP4, but not its exponents, ", plain,
                       kMxExponents, ". Get the folder again");
    }
    formats_.erase(name);
    formats_.erase(plain + kMxExponents);
    formats_[plain] = Format::kMxfp4;
  }
}

DequantizedReader::Format DequantizedReader::format_of(const std::string& name) const {
  return has(name) ? formats_.at(name) : Format::kPlain;
}

std::vector<std::string> DequantizedReader::names() const {
  const auto all = std::views::keys(formats_);
  return {all.begin(), all.end()};
}

bool DequantizedReader::is_empty(const std::string& name) const {
  return files_.is_empty(format_of(name) == Format::kMxfp4 ? name + kMxValues : name);
}

parallel::Shape DequantizedReader::shape(const std::string& name) const {
  if (format_of(name) != Format::kMxfp4) return files_.shape(name);
  const std::string exponents = name + kMxExponents;
  const parallel::Shape& groups = files_.shape(exponents);
  if (groups.size() != 3) throw InputError(exponents, " in ", folder_.string(), " is no stack");
  files_.expect(exponents, groups, {c10::kByte});
  return {groups[0], groups[2] * kMxGroup, groups[1]};
}

void DequantizedReader::expect(const std::string& name, const parallel::Shape& shape) const {
  const Format format = format_of(name);
  if (format == Format::kPlain) {
    files_.expect(name, shape);
  } else if (format == Format::kFp8 && (shape.size() == 2 || shape.size() == 3)) {
    expect_fp8(name, shape);
  } else if (format == Format::kMxfp4 && shape.size() == 3) {
    expect_mxfp4(name, shape);
  } else {
    throw InputError(name, " in ", folder_.string(), " is quantized, but only ",
                     format == Format::kFp8 ? "matrices" : "stacks of experts", " can be");
  }
}

at::Tensor DequantizedReader::read_rows(const std::string& name, int64_t first,
                                        int64_t count) const {
  const Format format = format_of(name);
  if (format == Format::kPlain) return files_.read_rows(name, first, count);
  expect(name, shape(name));
  return format == Format::kFp8 ? read_fp8(name, first, count) : read_mxfp4(name, first, count);
}

at::Tensor DequantizedReader::read_whole(const std::string& name) const {
  if (format_of(name) == Format::kPlain) return files_.read_whole(name);
  return read_rows(name, 0, shape(name).at(0)).to(at::kBFloat16).contiguous();
}

std::array<int64_t, 2> DequantizedReader::fp8_block(const std::string& name) const {
  const parallel::Shape& shape = files_.shape(name);
  const auto is_one = [](int64_t size) { return size == 1; };
  if (quantization_.block && !std::ranges::all_of(files_.shape(name + kFp8Factors), is_one))
    return *quantization_.block;
  return {std::max<int64_t>(shape.at(shape.size() - 2), 1), std::max<int64_t>(shape.back(), 1)};
}

void DequantizedReader::expect_fp8(const std::string& name, const parallel::Shape& shape) const {
  files_.expect(name, shape, fp8_types());
  const std::array<int64_t, 2> block = fp8_block(name);
  parallel::Shape grid = shape;
  for (size_t i = 0; i < block.size(); ++i) {
    int64_t& size = grid[grid.size() - 2 + i];
    size = (size + block.at(i) - 1) / block.at(i);
  }
  const std::string factors = name + kFp8Factors;
  const parallel::Shape& stored = files_.shape(factors);
  const bool is_one_number = stored.size() < 2 && parallel::Box::whole(grid).numel() == 1 &&
                             (stored.empty() || stored[0] == 1);
  if (stored != grid && !is_one_number) {
    throw InputError(factors, " in ", folder_.string(), " is [", join(stored), "], but the ",
                     "\"weight_block_size\" of config.json makes it [", join(grid), "]");
  }
  files_.expect(factors, stored);
}

at::Tensor DequantizedReader::read_fp8(const std::string& name, int64_t first,
                                       int64_t count) const {
  const at::Tensor values = files_.read_rows(name, first, count, fp8_types()).to(at::kFloat);
  const at::Tensor factors = files_.read_whole(name + kFp8Factors).to(at::kFloat);
  if (factors.numel() == 1) return values.mul_(factors.squeeze());
  const auto blocks_of = [](int64_t begin, int64_t size, int64_t block) {
    return at::arange(begin, begin + size, at::kLong).floor_divide_(block);
  };
  const auto [height, width] = fp8_block(name);
  const bool is_stack = values.dim() == 3;
  const at::Tensor of_rows =
      is_stack
          ? factors.narrow(0, first, count).index_select(1, blocks_of(0, values.size(1), height))
          : factors.index_select(0, blocks_of(first, count, height));
  return values.mul_(of_rows.index_select(-1, blocks_of(0, values.size(-1), width)));
}

// The plain tensor is [experts, inputs, outputs], and the stored groups run along the inputs.
void DequantizedReader::expect_mxfp4(const std::string& name, const parallel::Shape& shape) const {
  if (shape[1] % kMxGroup != 0) {
    throw InputError(name, " in ", folder_.string(), " is in MXFP4, whose groups of ", kMxGroup,
                     " do not divide the model's ", shape[1], " inputs");
  }
  const int64_t groups = shape[1] / kMxGroup;
  files_.expect(name + kMxValues, {shape[0], shape[2], groups, kMxGroup / 2}, {c10::kByte});
  files_.expect(name + kMxExponents, {shape[0], shape[2], groups}, {c10::kByte});
}

at::Tensor DequantizedReader::read_mxfp4(const std::string& name, int64_t first,
                                         int64_t count) const {
  const at::Tensor bytes = files_.read_rows(name + kMxValues, first, count, {c10::kByte});
  const at::Tensor factors = files_.read_rows(name + kMxExponents, first, count, {c10::kByte})
                                 .view(c10::kFloat8_e8m0fnu)
                                 .to(at::kFloat);
  const at::Tensor values = fp4_pairs().index_select(0, bytes.flatten().to(at::kInt));
  values.view({-1, kMxGroup}).mul_(factors.view({-1, 1}));
  return values.view({count, bytes.size(1), bytes.size(2) * kMxGroup}).mT();
}

}  // namespace meshtrain::checkpoint
