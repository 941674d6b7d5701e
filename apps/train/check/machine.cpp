#include <torch/version.h>

#include "apps/train/check/checks.h"
#include "checkpoint/manifest.h"
#include "device/cpu.h"
#include "device/gpu.h"
#include "device/memory.h"
#include "device/threads.h"
#include "diagnostics/stamp.h"
#include "diagnostics/text.h"
#include "io/file.h"
#include "kernels/detail/fallbacks.h"
#include "kernels/dispatch.h"
#include "kernels/self_check.h"
#include "trainer/hardware.h"

namespace meshtrain::app {
namespace {

using kernels::Operation;

std::string dtype_name(const at::TensorOptions& options) {
  return checkpoint::dtype_name(options.dtype().toScalarType());
}

std::string describe_device(const at::TensorOptions& compute) {
  const c10::Device where = compute.device();
  const std::string memory = byte_size(device::total_memory_bytes(where));
  if (where.is_cuda()) return concat(device::gpu_properties(where.index()).name, ", ", memory);
  const int threads = device::thread_count();
  return concat(device::cpu_name(), ", ", device::name_of(device::instruction_set()), ", ", threads,
                threads == 1 ? " thread, " : " threads, ", memory, "; ",
                !device::built_with_cuda() ? "this build has no CUDA"
                : device::gpu_count() == 0 ? "no GPU was found"
                                           : "job.device passes over the GPUs");
}

/// Returns text such as ", NVIDIA driver 580.95.05". CUDA's runtime knows only which CUDA the
/// driver supports.
std::string driver_release() {
  const io::Path file = "/sys/module/nvidia/version";
  if (!std::filesystem::exists(file)) return "";
  const std::string text = io::read_file(file);
  return ", NVIDIA driver " + text.substr(0, text.find('\n'));
}

std::string describe_libraries(const CheckedRank& rank) {
  return concat(
      "meshtrain ", rank.version, ", LibTorch ", TORCH_VERSION, ", ",
      rank.compute.device().is_cuda() ? device::gpu_library_versions() + driver_release() : "Gloo");
}

std::string describe_kernels(const at::TensorOptions& compute) {
  std::vector<std::string> parts;
  for (int index = 0; index < static_cast<int>(Operation::kCount); ++index) {
    const auto operation = static_cast<Operation>(index);
    const std::string kernel = kernels::kernel_serving(operation, compute);
    if (!kernel.empty()) parts.push_back(concat(kernels::name_of(operation), " (", kernel, ")"));
  }
  return join(parts);
}

/// Runs the operation's checks, stopping at the first failure.
void check_operation(const CheckedRank& rank, Operation operation,
                     const std::vector<kernels::KernelCheck>& checks,
                     const at::TensorOptions& options, Findings& findings) {
  const auto tuned = options.device().is_cuda() ? kernels::Variant::kGpu : kernels::Variant::kCpu;
  const std::string name = kernels::name_of(operation);
  std::vector<std::string> shapes;
  std::string fault;
  for (const kernels::KernelCheck& check : checks) {
    if (check.operation != operation || !fault.empty()) continue;
    shapes.push_back(check.name == name ? "small inputs" : check.name.substr(name.size() + 2));
    const auto known =
        std::ranges::find(rank.startup_faults, check.name, &kernels::KernelFault::check);
    fault = known != rank.startup_faults.end() && options.dtype() == rank.compute.dtype()
                ? known->reason
                : kernels::fault_of(check, tuned, options.dtype().toScalarType());
    // Attention is checked with cuDNN turned off, which is a slower path by design.
    if (!kernels::take_fallbacks().empty() && operation != Operation::kAttention) {
      shapes.back() += " (where a slower path ran instead)";
    }
  }
  findings.add_from_each(rank.world_group, concat("kernel ", name, " in ", dtype_name(options)),
                         fault.empty() ? "" : concat("on ", shapes.back(), ", ", fault),
                         "matches its reference on " + join(shapes, "; "));
}

}  // namespace

void describe_machine(const CheckedRank& rank, Findings& findings) {
  findings.add("machines", true, by_rank(rank.world_group.collect(host_name())));
  findings.add("devices", true, by_rank(rank.world_group.collect(describe_device(rank.compute))));
  findings.add("libraries", true, by_rank(rank.world_group.collect(describe_libraries(rank))));
  findings.add("kernels in " + dtype_name(rank.compute), true,
               by_rank(rank.world_group.collect(describe_kernels(rank.compute))));
}

void check_kernels(const CheckedRank& rank, Findings& findings) {
  const bool on_gpu = rank.compute.device().is_cuda();
  for (const at::TensorOptions& options : rank.precisions()) {
    std::vector<kernels::KernelCheck> checks = kernels::kernel_checks(options);
    std::ranges::copy(kernels::full_size_kernel_checks(options), std::back_inserter(checks));
    for (int index = 0; index < static_cast<int>(Operation::kCount); ++index) {
      const auto operation = static_cast<Operation>(index);
      // A GPU's attention kernels take only bfloat16, and only a GPU has cuDNN.
      const bool is_cudnn = operation == Operation::kCudnnAttention;
      const bool attends = is_cudnn || operation == Operation::kAttention;
      if (on_gpu ? attends && options.dtype() == at::kFloat : is_cudnn) continue;
      check_operation(rank, operation, checks, options, findings);
    }
  }
  if (on_gpu) device::release_gpu_cache(rank.compute.device().index());
}

}  // namespace meshtrain::app
