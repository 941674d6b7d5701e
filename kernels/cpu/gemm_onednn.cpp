#include <oneapi/dnnl/dnnl.hpp>

#include <map>
#include <optional>
#include <string_view>

#include "kernels/cpu/gemm.h"

namespace meshtrain::kernels::cpu {
namespace {

dnnl::memory::desc describe(const MatrixLayout& matrix) {
  using Type = dnnl::memory::data_type;
  return {{matrix.rows, matrix.columns},
          matrix.bfloat16 ? Type::bf16 : Type::f32,
          dnnl::memory::dims{matrix.row_stride, matrix.column_stride}};
}

struct Routine {
  dnnl::matmul::primitive_desc description;
  dnnl::matmul product;
};

std::optional<Routine> generate(const GemmShape& shape, const dnnl::engine& engine) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (shape.accumulate) {
    dnnl::post_ops add_to_output;
    add_to_output.append_sum();
    attributes.set_post_ops(add_to_output);
  }
  constexpr bool kAllowEmpty = true;
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc description(engine, describe(shape.a), describe(shape.b),
                                                 describe(shape.out), attributes, kAllowEmpty);
#else
  const dnnl::matmul::primitive_desc description(
      dnnl::matmul::desc(describe(shape.a), describe(shape.b), describe(shape.out)), attributes,
      engine, kAllowEmpty);
#endif
  // oneDNN's own last resort is a scalar loop, far slower than the caller's.
  if (!description || std::string_view(description.impl_info_str()).starts_with("ref")) {
    return std::nullopt;
  }
  return Routine{.description = description, .product = dnnl::matmul(description)};
}

struct RoutineCache {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::map<GemmShape, std::optional<Routine>> routines;
};

}  // namespace

bool library_gemm(const GemmShape& shape, void* out, void* a, void* b,
                  const AllocateScratch& allocate_scratch) {
  // Generating a routine takes a millisecond, and a run has a few dozen shapes.
  thread_local RoutineCache cache;
  auto found = cache.routines.find(shape);
  if (found == cache.routines.end()) {
    found = cache.routines.emplace(shape, generate(shape, cache.engine)).first;
  }
  const std::optional<Routine>& routine = found->second;
  if (!routine) return false;
  const auto& [description, product] = *routine;
  const dnnl::memory::desc scratch = description.scratchpad_desc();
  product.execute(cache.stream, {{DNNL_ARG_SRC, {description.src_desc(), cache.engine, a}},
                                 {DNNL_ARG_WEIGHTS, {description.weights_desc(), cache.engine, b}},
                                 {DNNL_ARG_DST, {description.dst_desc(), cache.engine, out}},
                                 {DNNL_ARG_SCRATCHPAD,
                                  {scratch, cache.engine, allocate_scratch(scratch.get_size())}}});
  cache.stream.wait();
  return true;
}

std::string gemm_library() {
  const dnnl::version_t& version = *dnnl::version();
  return "oneDNN " + std::to_string(version.major) + "." + std::to_string(version.minor) + "." +
         std::to_string(version.patch);
}

}  // namespace meshtrain::kernels::cpu
