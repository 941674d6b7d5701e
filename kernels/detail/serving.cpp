#include "kernels/detail/serving.h"

#include <ATen/ops/empty.h>

#include <array>

#include "device/cpu.h"
#include "kernels/cpu/gemm.h"
#include "kernels/gpu/flash.h"

namespace meshtrain::kernels {
namespace {

std::string cpu_kernel(Operation operation, at::ScalarType dtype) {
  const device::InstructionSet instructions = device::instruction_set();
  if (operation == Operation::kCudnnAttention) return "";
  if (operation == Operation::kCopies) return "LibTorch";
  const bool is_gemm = operation == Operation::kMatmul || operation == Operation::kGroupedMatmul;
  if (!is_gemm || cpu::has_packed_gemm(dtype == at::kBFloat16))
    return "ours, " + device::name_of(instructions);
  return cpu::gemm_library().empty() ? "LibTorch" : cpu::gemm_library();
}

std::string gpu_kernel(Operation operation, const at::Tensor& heads) {
  const bool has_flash = gpu::has_flash_kernel(heads);
  if (operation == Operation::kMatmul) return "cuBLASLt";
  if (operation == Operation::kGroupedMatmul) return "CUTLASS where PyTorch has it, or cuBLASLt";
  if (operation == Operation::kAttention) return has_flash ? "FlashAttention-2" : "the reference";
  if (operation != Operation::kCudnnAttention) return "ours, CUDA";
  return has_flash && gpu::suits_cudnn({heads, heads, heads}, {.causal = true})
             ? "cuDNN, unless there are document masks"
             : "not offered by PyTorch here";
}

}  // namespace

std::string name_of(Operation operation) {
  constexpr std::array<const char*, static_cast<size_t>(Operation::kCount)> kNames{
      "GEMM",
      "RMSNorm",
      "RoPE",
      "SwiGLU",
      "attention",
      "cuDNN attention",
      "cross-entropy",
      "AdamW",
      "gradient norm",
      "initial values",
      "FSDP copy",
      "grouped GEMM",
      "weighted SwiGLU",
      "row sum"};
  return kNames.at(static_cast<size_t>(operation));
}

std::string kernel_serving(Operation operation, const at::TensorOptions& options) {
  const at::Tensor heads = at::empty({1, 2048, 1, 128}, options);
  const Variant variant = variant_for(operation, heads);
  if (variant == Variant::kReference) return "the reference";
  return variant == Variant::kCpu ? cpu_kernel(operation, heads.scalar_type())
                                  : gpu_kernel(operation, heads);
}

}  // namespace meshtrain::kernels
