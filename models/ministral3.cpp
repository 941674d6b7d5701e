// Ministral 3 (Mistral AI 2025): a Mistral with YaRN, whose queries grow with the logarithm of
// their position beyond the original context.

#include "device/transfer.h"
#include "models/decoder.h"
#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"

namespace meshtrain::models::ministral3 {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 34,
  "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "eos_token_id": 2,
  "max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "sliding_window": null,
  "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
    "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})";

constexpr const char* kGrowth = "query_growth";
constexpr const char* kHfGrowth = "llama_4_scaling_beta";

class Attention final : public common::Attention {
 public:
  Attention(nn::Module& parent, const common::BlockSettings& settings)
      : common::Attention(parent, settings),
        growth_(settings.sizes.own.real(kGrowth)),
        context_(settings.sizes.rope_original_context) {
    if (growth_ > 0 && context_ == 0) {
      throw InputError("model.query_growth is ", growth_,
                       ", which needs a model.rope_scaling with ",
                       "a model.rope_original_context. Set those, or set it to 0");
    }
  }

 protected:
  void prepare_heads(nn::Tape& tape, at::Tensor& q, at::Tensor& /*k*/) override {
    const nn::MicroBatch& batch = tape.batch();
    at::Tensor positions = batch.positions;
    if (growth_ == 0 || q.is_meta() || positions.max().item<int64_t>() < context_) return;
    // Unlike RoPE, the growth is not relative, so a document's place in its sample would show.
    if (batch.documents.defined() && !batch.shared_prefixes)
      positions = nn::offsets_in_documents(batch.documents).index_select(1, positions).flatten();
    const at::Tensor factors =
        positions.div(context_, "floor").to(at::kDouble).log1p().mul(growth_).add(1);
    const at::Tensor per_token = factors.to(at::kFloat).repeat({q.size(0) / factors.size(0)});
    q = q.mul(device::upload(per_token, q.device()).unsqueeze(1)).to(q.scalar_type());
  }

 private:
  double growth_;
  int64_t context_;
};

std::vector<Flavor> flavors() {
  ModelSizes base{.head_dim = 128,
                  .vocab_size = 131072,
                  .rope_theta = 1e6,
                  .rope_scaling = 16,
                  .rope_type = "yarn",
                  .rope_original_context = 16384,
                  .rope_attention_factor = 1};
  base.set(kGrowth, 0.1);
  ModelSizes debug = base.with_shape(256, 6, 8, 2, 768);
  debug.head_dim = 32;
  debug.vocab_size = 2048;
  debug.rope_original_context = 128;
  ModelSizes smallest = base.with_shape(3072, 26, 32, 8, 9216);
  smallest.tie_embeddings = true;
  ModelSizes largest = base.with_shape(5120, 40, 32, 8, 16384);
  largest.rope_theta = 1e9;
  return {{"debugmodel", debug},
          {"3B", smallest},
          {"8B", base.with_shape(4096, 34, 32, 8, 14336)},
          {"14B", largest}};
}

void read_config(const HfFields& config, HfModel& model) {
  read_window_of_all_layers(config, model);
  model.sizes.set(kGrowth, config.rope().get_or_zero<double>(kHfGrowth));
}

/// The class reads both keys, whatever its RoPE is.
void write_config(const ModelSizes& sizes, io::Json& config) {
  io::Json& rope = config["rope_scaling"];
  rope[kHfGrowth] = sizes.own.real(kGrowth);
  rope.emplace("rope_type", "default");
  rope.emplace("rope_theta", sizes.rope_theta);
  rope.emplace("original_max_position_embeddings", 1);
}

}  // namespace

Family family() {
  Family ministral = mistral::family();
  ministral.name = "ministral3";
  ministral.flavors = flavors();
  ministral.build = common::decoder_with<Attention>;
  ministral.keys = {{.name = kGrowth,
                     .value = 0.0,
                     .help = "A query is multiplied by 1 + query_growth ln(1 + floor(position / "
                             "rope_original_context)) (llama_4_scaling_beta)",
                     .lowest = 0}};
  ministral.hf_classes = {{"ministral3",
                           "Ministral3ForCausalLM",
                           kHfDefaults,
                           read_config,
                           write_config,
                           {"mistral3"}}};
  return ministral;
}

}  // namespace meshtrain::models::ministral3
