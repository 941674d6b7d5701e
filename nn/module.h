#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "nn/parameter.h"

namespace meshtrain::nn {

/// A named node of a model. A module joins its parent when it is constructed, so declaring it as a
/// member is all that it takes. Parameters lie in memory in the order of construction.
class Module {
 public:
  /// An empty `name` adds nothing to the names of the children.
  Module(Module& parent, std::string_view name);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// With its parents', as in "layers.0.attention".
  [[nodiscard]] const std::string& name() const { return name_; }
  /// This module and all below it.
  std::vector<Module*> modules();
  /// Those of `modules()`. A tied parameter appears once.
  [[nodiscard]] std::vector<Parameter*> parameters() const;

 protected:
  Module() = default;
  Parameter& add_parameter(std::string_view name, std::vector<int64_t> shape, Init init);
  /// Uses a parameter that another module owns.
  Parameter& tie_parameter(Parameter& parameter);

 private:
  [[nodiscard]] std::string name_of_child(std::string_view child) const;

  std::string name_;
  std::vector<Module*> children_;
  std::vector<Parameter*> used_;
  std::vector<std::unique_ptr<Parameter>> owned_;
};

}  // namespace meshtrain::nn
