#pragma once

#include <vector>

#include "models/family.h"

// The built-in families. Each is the source file of its name, and a variant starts from a copy of
// what that returns.
namespace meshtrain::models {

// clang-format off
namespace llama3 { Family family(); }
namespace qwen3 { Family family(); }
namespace qwen2 { Family family(); }
namespace mistral { Family family(); }
namespace mixtral { Family family(); }
namespace deepseek_v3 { Family family(); }
namespace ministral { Family family(); }
namespace ministral3 { Family family(); }
namespace smollm3 { Family family(); }
namespace olmo2 { Family family(); }
namespace olmo3 { Family family(); }
namespace granite { Family family(); }
namespace phi3 { Family family(); }
namespace gemma3_text { Family family(); }
namespace olmoe { Family family(); }
namespace glm4_moe { Family family(); }
namespace gpt_oss { Family family(); }
namespace kimi_k2 { Family family(); }
namespace qwen3_next { Family family(); }
namespace qwen3_5_text { Family family(); }
namespace qwen3_5_moe_text { Family family(); }
// clang-format on

inline std::vector<Family> built_in_families() {
  return {llama3::family(),     qwen3::family(),        qwen2::family(),
          mistral::family(),    mixtral::family(),      deepseek_v3::family(),
          ministral::family(),  ministral3::family(),   smollm3::family(),
          olmo2::family(),      olmo3::family(),        granite::family(),
          phi3::family(),       gemma3_text::family(),  olmoe::family(),
          glm4_moe::family(),   gpt_oss::family(),      kimi_k2::family(),
          qwen3_next::family(), qwen3_5_text::family(), qwen3_5_moe_text::family()};
}

}  // namespace meshtrain::models
