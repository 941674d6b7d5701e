meshtrain_library(models TORCH COLD
  SOURCES decoder.cpp family.cpp feed_forward.cpp model_spec.cpp sizes.cpp stored_model.cpp
    hf_config.cpp hf_config_writer.cpp hf_feed_forward.cpp hf_rope.cpp hf_tensors.cpp
    deepseek_v3.cpp llama3.cpp mistral.cpp mixtral.cpp qwen2.cpp qwen3.cpp
    gemma3_text.cpp granite.cpp ministral.cpp ministral3.cpp olmo2.cpp olmo3.cpp phi3.cpp smollm3.cpp
    glm4_moe.cpp gpt_oss.cpp kimi_k2.cpp olmoe.cpp
    delta_net.cpp qwen3_next.cpp qwen3_5_text.cpp qwen3_5_moe_text.cpp
  USES nn parallel)
