#include "device/span.h"

#include <ATen/record_function.h>

namespace meshtrain::device {
namespace {

c10::IValue to_ivalue(const auto& variant) {
  return std::visit([](const auto& value) { return c10::IValue(value); }, variant);
}

}  // namespace

bool is_traced() { return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value(); }

Span Span::with_details(const char* category, const std::string& name, const Details& details) {
  std::unordered_map<std::string, c10::IValue> keywords{{kCategory, category}};
  for (const auto& [key, value] : details) keywords.emplace(key, to_ivalue(value));
  const auto record = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  // Older releases of Kineto write a name into their JSON without escaping it.
  record->before(replaced(name, "\"", "'"), c10::ArrayRef<const c10::IValue>(), &keywords);
  Span span;
  span.record_ = record;
  return span;
}

Span Span::of_operator(const char* name, const std::vector<Input>& inputs) {
  std::vector<c10::IValue> values;
  values.reserve(inputs.size());
  for (const Input& input : inputs) values.push_back(to_ivalue(input));
  const auto record = std::make_shared<at::RecordFunction>(at::RecordScope::FUNCTION);
  record->before(name, &values);
  Span span;
  span.record_ = record;
  return span;
}

}  // namespace meshtrain::device
