#include "checkpoint/dequantized.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

using QuantizedAs = models::HfQuantization::Format;

class Dequantized : public testing::Test {
 protected:
  /// Stores each tensor in its own dtype.
  [[nodiscard]] checkpoint::DequantizedReader reader_of(
      const std::map<std::string, at::Tensor>& tensors, models::HfQuantization quantization) const {
    std::vector<checkpoint::TensorToWrite> list;
    list.reserve(tensors.size());
    for (const auto& [name, values] : tensors) {
      list.push_back({.name = name,
                      .shape = values.sizes().vec(),
                      .values = [tensor = values] { return tensor; },
                      .dtype = values.scalar_type()});
    }
    io::Outputs outputs({.force = true});
    checkpoint::write_safetensors(folder.path(), list, at::kFloat, INT64_MAX, outputs);
    outputs.publish();
    return {folder.path(), quantization};
  }

  TempFolder folder;
};

TEST_F(Dequantized, EachFp8ValueTakesTheFactorOfItsBlockAlsoAtTheEdges) {
  const at::Tensor values = at::arange(15, at::kFloat).view({5, 3});
  const checkpoint::DequantizedReader reader =
      reader_of({{"w", values.to(at::kFloat8_e4m3fn)},
                 {"w_scale_inv", at::tensor({1.0F, 2.0F, 3.0F, 4.0F, 5.0F, 6.0F}).view({3, 2})}},
                {.format = QuantizedAs::kFp8, .block = std::array<int64_t, 2>{2, 2}});
  EXPECT_EQ(reader.names(), std::vector<std::string>{"w"});
  const at::Tensor factors = at::tensor({1, 1, 2, 3, 3, 4, 3, 3, 4, 5, 5, 6}).view({4, 3});
  EXPECT_TRUE(identical(reader.read_rows("w", 1, 4), values.slice(0, 1).mul(factors)));
  EXPECT_TRUE(refuses([&] { reader.expect("w", {5, 4}); }, {"w in", "[5, 3]"}));
}

TEST_F(Dequantized, Mxfp4HasTheLowerBitsFirstAndIsTransposed) {
  // Byte i holds code i and then code 15 - i. There are two experts, with one output and two
  // groups.
  const at::Tensor bytes = at::arange(16).add(at::arange(15, -1, -1), 16).to(at::kByte);
  const checkpoint::DequantizedReader reader =
      reader_of({{"w_blocks", bytes.repeat({2, 1, 2, 1})},
                 {"w_scales", at::tensor({0, 0, 128, 125}).to(at::kByte).view({2, 1, 2})}},
                {.format = QuantizedAs::kMxfp4});
  EXPECT_EQ(reader.names(), std::vector<std::string>{"w"});
  EXPECT_EQ(reader.shape("w"), (parallel::Shape{2, 64, 1}));
  const at::Tensor groups = reader.read_rows("w", 1, 1).reshape({2, 2, 8, 2});
  const at::Tensor magnitudes = at::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
  EXPECT_TRUE(groups[0][0].select(1, 0).equal(magnitudes.mul(2)));
  EXPECT_TRUE(groups[0][1].select(1, 0).equal(magnitudes.mul(-2)));
  EXPECT_TRUE(groups[1][0].select(1, 1).equal(magnitudes.flip(0).div(-4)));
  EXPECT_TRUE(refuses([&] { reader.expect("w", {2, 60, 1}); }, {"MXFP4", "60 inputs"}));
}

}  // namespace
}  // namespace meshtrain::test
