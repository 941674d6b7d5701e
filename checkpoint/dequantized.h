#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "models/hf_config.h"

namespace meshtrain::checkpoint {

/// Shows the tensors of a folder as its unquantized model has them. A quantized one goes by its
/// plain name and shape, and only the rows that are read are decoded. It knows two formats:
/// - FP8 (DeepSeek-AI 2024): NAME holds 8-bit floats, and NAME_scale_inv a factor for each block.
/// - MXFP4 (Rouhani et al. 2023): NAME_blocks holds 4-bit floats in groups of 32, and NAME_scales a
///   power of two for each group.
class DequantizedReader {
 public:
  /// Refuses quantized values without their scales, and the reverse.
  DequantizedReader(io::Path folder, models::HfQuantization quantization);

  // These do what those of a SafetensorsReader do.

  [[nodiscard]] bool has(const std::string& name) const { return formats_.contains(name); }
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool is_empty(const std::string& name) const;
  [[nodiscard]] parallel::Shape shape(const std::string& name) const;
  void expect(const std::string& name, const parallel::Shape& shape) const;
  [[nodiscard]] at::Tensor read_rows(const std::string& name, int64_t first, int64_t count) const;
  /// Returns a plain tensor in its own dtype, and a quantized one in bfloat16.
  [[nodiscard]] at::Tensor read_whole(const std::string& name) const;

 private:
  using Format = models::HfQuantization::Format;

  void find_fp8_tensors();
  void find_mxfp4_tensors();
  [[nodiscard]] Format format_of(const std::string& name) const;
  /// Returns the rows and the columns that share a factor, in the matrices of an FP8 tensor.
  [[nodiscard]] std::array<int64_t, 2> fp8_block(const std::string& name) const;
  void expect_fp8(const std::string& name, const parallel::Shape& shape) const;
  void expect_mxfp4(const std::string& name, const parallel::Shape& shape) const;
  [[nodiscard]] at::Tensor read_fp8(const std::string& name, int64_t first, int64_t count) const;
  [[nodiscard]] at::Tensor read_mxfp4(const std::string& name, int64_t first, int64_t count) const;

  io::Path folder_;
  SafetensorsReader files_;
  models::HfQuantization quantization_;
  std::map<std::string, Format> formats_;
};

}  // namespace meshtrain::checkpoint
