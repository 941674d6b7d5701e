// Launches of our own kernels, which run through their host path, and cuBLASLt.

#include <ATen/ops/from_blob.h>
#include <c10/util/Type.h>
#include <cublasLt.h>

#include <cstring>

#include "kernels/gpu/launch.h"
#include "tests/cuda_double/device.h"

using namespace meshtrain::cuda_double;
using namespace meshtrain::kernels::gpu;

namespace {

/// Lists a kernel's pointers, and turns each into the host's.
struct Pointers {
  template <class T>
  void take(T*& pointer) {
    if (pointer == nullptr) return;
    memory.push_back(pointer);
    pointer = reinterpret_cast<T*>(on_host(pointer));
  }
  void take(Values& values) { take(values.bytes); }
  void take(Matrix& matrix) { take(matrix.values); }
  template <class Entry>
  void take(List<Entry>& list) {
    for (Entry& entry : list.entries) {
      if (entry.blocks() > 0) take(entry);
    }
  }
  void all(auto&... fields) { (take(fields), ...); }

  void take(RmsNormForward& k) { all(k.x, k.branch, k.weight, k.sum, k.normed, k.inverse_rms); }
  void take(RmsNormBackward& k) {
    all(k.grad_normed, k.grad_sum, k.sum, k.inverse_rms, k.weight, k.result);
  }
  void take(RmsNormWeightGradient& k) { all(k.grad_normed, k.sum, k.inverse_rms, k.parts); }
  void take(Rope& k) { all(k.out.values, k.x.values, k.angles); }
  void take(GatedForward& k) { all(k.gate, k.up, k.weights, k.out); }
  void take(GatedBackward& k) {
    all(k.grad, k.gate, k.up, k.weights, k.grad_gate, k.grad_up, k.grad_weights);
  }
  void take(SumRows& k) { all(k.rows, k.slots, k.base, k.out); }
  void take(AddGroupTerms& k) { all(k.out, k.terms, k.ends); }
  void take(SoftCap& k) { all(k.logits); }
  void take(CrossEntropyStatistics& k) { all(k.logits, k.targets, k.statistics); }
  void take(CrossEntropyGradient& k) { all(k.logits, k.targets, k.log_sum_exp); }
  void take(TailedRows& k) { all(k.tokens, k.tail); }
  void take(ConvWindow& k) { all(k.x, k.taps, k.offsets); }
  void take(CausalConv& k) { all(k.in, k.out); }
  void take(CausalConvInputGradient& k) { all(k.in, k.grad_sums, k.result); }
  void take(CausalConvTapGradient& k) { all(k.in, k.grad_sums, k.parts); }
  void take(GatedHeads& k) { all(k.x, k.gate, k.weight); }
  void take(GatedNormForward& k) { all(k.in, k.out); }
  void take(GatedNormBackward& k) { all(k.in, k.grad, k.grad_x, k.grad_gate, k.inverse_rms); }
  void take(GatedNormWeightGradient& k) { all(k.in, k.grad, k.inverse_rms, k.parts); }
  void take(FillNormal& k) { all(k.out); }
  void take(AdamW::Entry& k) { all(k.weight, k.gradient, k.exp_avg, k.exp_avg_sq, k.compute_copy); }
  void take(SumOfSquares::Entry& k) { all(k.values, k.sums); }
  void take(CopyMatrices::Entry& k) { all(k.to, k.from); }
  void take(AdamW& k) { take(k.list); }
  void take(SumOfSquares& k) { take(k.list); }
  void take(CopyMatrices& k) { take(k.list); }

  std::vector<const void*> memory;
};

template <class One>
bool launch_if_named(const std::string& symbol, const void* argument, int64_t blocks,
                     cudaStream_t stream) {
  const std::string type = c10::demangle_type<One>();
  if (symbol.find(c10::str("run_blocks<", type, ">")) == std::string::npos) return false;
  const std::string name = type.substr(type.rfind(':') + 1);
  One kernel = *static_cast<const One*>(argument);
  Pointers pointers;
  pointers.take(kernel);
  if (name == setting("SPOILED_KERNEL")) --blocks;
  submit(stream, {.name = name, .memory = pointers.memory, .run = [kernel, blocks] {
                    for (int64_t index = 0; index < blocks; ++index) kernel(HostBlock{index});
                  }});
  return true;
}

template <class... All>
bool launch_one_of(const std::variant<All...>* /*types*/, const auto&... arguments) {
  return (launch_if_named<All>(arguments...) || ...);
}

std::map<const void*, const char*>& kernel_symbols() {
  static std::map<const void*, const char*> symbols;
  return symbols;
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

LaunchShape& pushed_shape() {
  thread_local LaunchShape shape{};
  return shape;
}

/// Stands behind each of cuBLASLt's descriptors.
struct Description {
  static Description& of(void* handle) { return *static_cast<Description*>(handle); }

  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  std::map<int, uint64_t> attributes;
};

template <class Handle>
cublasStatus_t create(Handle** handle, const Description& description = {}) {
  *handle = reinterpret_cast<Handle*>(new Description(description));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* handle) {
  delete &Description::of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_attribute(void* handle, int attribute, const void* value, size_t bytes) {
  std::memcpy(&Description::of(handle).attributes[attribute], value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

at::Tensor matrix_at(const void* address, void* layout, uint64_t promised_alignment) {
  const Description& shape = Description::of(layout);
  const auto batch = static_cast<int64_t>(shape.attributes.at(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT));
  const auto stride =
      static_cast<int64_t>(shape.attributes.at(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET));
  const at::ScalarType dtype = shape.type == CUDA_R_16BF ? at::kBFloat16 : at::kFloat;
  if (shape.leading < shape.rows) fail("cublasLtMatmul has a leading dimension below its rows");
  if ((reinterpret_cast<uintptr_t>(address) | (stride * c10::elementSize(dtype))) %
          promised_alignment !=
      0) {
    fail("cublasLtMatmul has an address that is less aligned than its algorithm was told");
  }
  return at::from_blob(on_host(address), {batch, shape.rows, shape.columns},
                       {stride, 1, shape.leading}, dtype);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// bugprone-reserved-identifier)
extern "C" {

// What nvcc's generated code calls.
void** __cudaRegisterFatBinary(void* /*binary*/) { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void** /*binary*/, const void* stub, const char* symbol) {
  kernel_symbols()[stub] = symbol;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_shape() = {grid, block, shared_bytes, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  const LaunchShape& shape = pushed_shape();
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(shape.grid, shape.block, shape.shared_bytes, shape.stream);
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t /*shared_bytes*/, cudaStream_t stream) {
  const std::string symbol = c10::demangle(kernel_symbols().at(kernel));
  if (!launch_one_of(static_cast<Kernel*>(nullptr), symbol, arguments[0], grid.x, stream)) {
    fail("it cannot run the kernel " + symbol);
  }
  if (grid.x == 0 || block.x != kThreads)
    fail("a launch has no blocks, or the wrong number of threads");
  return cudaSuccess;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  return create(layout, {type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, size_t bytes) {
  const size_t expected = which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? 4 : 8;
  return bytes == expected ? set_attribute(layout, which, value, bytes)
                           : CUBLAS_STATUS_INVALID_VALUE;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t /*compute*/, cudaDataType_t /*scale*/) {
  return create(operation);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy(operation);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void* value, size_t bytes) {
  return set_attribute(operation, which, value, bytes);
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
  return create(wishes);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return destroy(wishes);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void* value, size_t bytes) {
  return set_attribute(wishes, which, value, bytes);
}

// The algorithm remembers the alignments that it was chosen for.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*library*/, cublasLtMatmulDesc_t /*operation*/, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
    cublasLtMatmulPreference_t wishes, int /*most*/, cublasLtMatmulHeuristicResult_t* results,
    int* found) {
  if (Description::of(a).type != Description::of(b).type) return CUBLAS_STATUS_NOT_SUPPORTED;
  for (int i = 0; i < 3; ++i) {
    const int which = CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i;
    results->algo.data[i] =
        Description::of(wishes).attributes.try_emplace(which, 256).first->second;
  }
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*library*/, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t /*workspace_bytes*/, cudaStream_t stream) {
  const auto as_asked = [&](const at::Tensor& matrix, int which) {
    return Description::of(operation).attributes[which] == CUBLAS_OP_T ? matrix.mT() : matrix;
  };
  const at::Tensor left =
      as_asked(matrix_at(a, a_layout, algorithm->data[0]), CUBLASLT_MATMUL_DESC_TRANSA);
  const at::Tensor right =
      as_asked(matrix_at(b, b_layout, algorithm->data[1]), CUBLASLT_MATMUL_DESC_TRANSB);
  const at::Tensor added = matrix_at(c, c_layout, algorithm->data[2]);
  const at::Tensor out = matrix_at(d, d_layout, algorithm->data[2]);
  const auto run = [=, scale = *static_cast<const float*>(alpha),
                    keep = *static_cast<const float*>(beta)] {
    out.copy_(added.to(at::kFloat).baddbmm(left.to(at::kFloat), right.to(at::kFloat), keep, scale));
  };
  submit(stream, {.name = c10::str("cublasLtMatmul of ", left.sizes(), right.sizes(),
                                   left.strides(), right.strides()),
                  .memory = {a, b, c, d, workspace},
                  .run = run});
  return CUBLAS_STATUS_SUCCESS;
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// bugprone-reserved-identifier)
