#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels/gpu/launch.h"

namespace meshtrain::kernels::gpu {
namespace {

constexpr int kWarps = kThreads / kWarpSize;

/// All-reduces `own` within each group of `lanes` by warp shuffles. `Part` must consist of floats.
template <class Part>
__device__ __forceinline__ Part merge_lanes(int lanes, Part own) {
  constexpr int kWords = sizeof(Part) / sizeof(float);
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    float words[kWords];
    memcpy(words, &own, sizeof(Part));
#pragma unroll
    for (float& word : words) word = __shfl_xor_sync(0xFFFFFFFFU, word, distance);
    Part other;
    memcpy(&other, words, sizeof(Part));
    own = Part::merge(own, other);
  }
  return own;
}

struct DeviceBlock {
  template <class Body>
  __device__ void each(const Body& body) const {
    body(static_cast<int>(threadIdx.x));
  }

  template <class Body>
  __device__ auto reduce(const Body& body) const {
    using Part = decltype(body(0));
    __shared__ Part of_warp[kWarps];
    const Part own = merge_lanes(kWarpSize, body(static_cast<int>(threadIdx.x)));
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    const Part part = of_warp[threadIdx.x % kWarps];
    __syncthreads();  // before a later reduction writes there
    return merge_lanes(kWarps, part);
  }

  template <class Body, class Use>
  __device__ void reduce_in_teams(int size, const Body& body, const Use& use) const {
    const int thread = static_cast<int>(threadIdx.x);
    use(thread, size == kThreads ? reduce(body) : merge_lanes(size, body(thread)));
  }

  int64_t index;
};

// __grid_constant__ lets threads index a tensor list in place, without a local copy each.
template <class One>
__global__ void __launch_bounds__(kThreads) run_blocks(const __grid_constant__ One kernel) {
  kernel(DeviceBlock{blockIdx.x});
}

struct Launch {
  template <class One>
  void operator()(const One& kernel) const {
    static_assert(sizeof(One) <= 4096, "a kernel's arguments may have 4 KiB");
    run_blocks<<<blocks, kThreads, 0, stream>>>(kernel);
  }

  unsigned blocks;
  cudaStream_t stream;
};

}  // namespace

void launch_on_gpu(const Kernel& kernel, int64_t blocks, void* stream) {
  std::visit(Launch{static_cast<unsigned>(blocks), static_cast<cudaStream_t>(stream)}, kernel);
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    throw std::runtime_error(std::string("a GPU kernel failed: ") + cudaGetErrorString(status));
  }
}

}  // namespace meshtrain::kernels::gpu
