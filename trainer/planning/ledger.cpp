#include "trainer/planning/ledger.h"

#include <c10/core/Allocator.h>
#include <torch/library.h>

#include <ATen/core/dispatch/Dispatcher.h>

namespace meshtrain::trainer {
namespace {

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    MetaLedger& ledger = MetaLedger::get();
    auto* bytes = new int64_t(static_cast<int64_t>(size));
    ledger.live += *bytes;
    ledger.ever_allocated += *bytes;
    ledger.peak = std::max(ledger.peak, ledger.live);
    const auto release = [](void* context) {
      const std::unique_ptr<int64_t> freed(static_cast<int64_t*>(context));
      MetaLedger::get().live -= *freed;
    };
    return {nullptr, bytes, release, c10::Device(c10::kMeta)};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}
};

/// For the operators whose meta kernels PyTorch has only in Python. One that writes to an argument
/// has nothing to do but return it.
void infer_result(const c10::OperatorHandle& called, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = called.schema();
  const std::vector<c10::IValue> arguments = torch::jit::pop(*stack, schema.arguments().size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias == nullptr || !alias->isWrite() || schema.returns().size() != 1) continue;
    const at::Tensor& result = arguments[i].toTensor();
    if (i > 0 && result.numel() == 0) result.resize_(arguments[0].toTensor().sizes());
    stack->emplace_back(result);
    return;
  }
  TORCH_CHECK(schema.name() == "aten::index_select", "the planner does not know the result of ",
              schema.name());
  std::vector<int64_t> sizes = arguments[0].toTensor().sizes().vec();
  sizes.at(arguments[1].toInt()) = arguments[2].toTensor().numel();
  stack->emplace_back(arguments[0].toTensor().new_empty(sizes));
}

struct Installation {
  Installation() {
    c10::SetAllocator(c10::kMeta, &allocator, /*priority=*/1);
    missing_kernels.fallback(torch::CppFunction::makeFromBoxedFunction<&infer_result>());
  }

  MetaLedger ledger;
  CountingAllocator allocator;
  torch::Library missing_kernels = MAKE_TORCH_LIBRARY_IMPL(_, Meta);
};

}  // namespace

MetaLedger& MetaLedger::get() {
  static auto* const installation = new Installation;  // never destroyed, like any allocator
  return installation->ledger;
}

}  // namespace meshtrain::trainer
