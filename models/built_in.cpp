#include "diagnostics/error.h"
#include "models/deepseek_v3/family.h"
#include "models/family.h"
#include "models/llama3/family.h"
#include "models/mistral/family.h"
#include "models/mixtral/family.h"
#include "models/qwen2/family.h"
#include "models/qwen3/family.h"

namespace meshtrain::models {

std::vector<Family> families() {
  return {llama3::family(),  qwen3::family(),   qwen2::family(),
          mistral::family(), mixtral::family(), deepseek_v3::family()};
}

Family find_family(const std::string& name) {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    if (family.name == lowercase(name)) return family;
    names.push_back(family.name);
  }
  throw InputError("model.name is \"", name, "\"; it must be one of ", join(names));
}

}  // namespace meshtrain::models
