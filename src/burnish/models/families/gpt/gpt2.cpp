// GPT-2: MHA, learned position embeddings, LayerNorm and a GELU MLP. Its Conv1D layers store their
// weights as [in, out].

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec gpt2_spec(const Fields& config) {
  // transformers also accepts the standard names of these sizes.
  const auto key = [&](const char* common, const char* gpt2_name) {
    return config.has(common) ? common : gpt2_name;
  };
  const int64_t hidden_size = config.size(key("hidden_size", "n_embd"), 768);
  const int64_t num_heads = config.size(key("num_attention_heads", "n_head"), 12);
  if (hidden_size % num_heads != 0) config.fail("n_head", "must divide n_embd");
  const int64_t head_dim = hidden_size / num_heads;
  const double eps = config.positive("layer_norm_epsilon", 1e-5);

  nn::DecoderSpec spec{
      .vocab_size = config.size("vocab_size", 50257),
      .hidden_size = hidden_size,
      .embedding = "transformer.wte",
      .embedding_dropout = config.probability("embd_pdrop", 0.1),
      .position_embedding = "transformer.wpe",
      .learned_positions = config.size(key("max_position_embeddings", "n_positions"), 1024),
      .final_norm = nn::NormSpec{"transformer.ln_f", eps, nn::NormSpec::kLayer},
      .tie_word_embeddings = config.get("tie_word_embeddings", true),
  };
  const int64_t layers = read_num_layers(config, key("num_hidden_layers", "n_layer"), 12);
  for (int64_t index = 0; index < layers; ++index) {
    const auto name = [&](const char* module) {
      return formatted("transformer.h.{}.{}", index, module);
    };
    const auto conv = [&](const char* module) {
      return nn::LinearSpec{.names = {name(module)}, .bias = true, .transposed = true};
    };
    double scale = config.get("scale_attn_weights", true) ? 1 / std::sqrt(head_dim) : 1;
    if (config.get("scale_attn_by_inverse_layer_idx", false))
      scale /= static_cast<double>(index + 1);
    spec.layers.push_back({
        .attention_branch =
            nn::ResidualBranchSpec{nn::NormSpec{name("ln_1"), eps, nn::NormSpec::kLayer}},
        .attention = nn::AttentionSpec{.num_heads = num_heads,
                                       .num_kv_heads = num_heads,
                                       .head_dim = head_dim,
                                       .v_head_dim = head_dim,
                                       .scale = scale,
                                       .dropout = config.probability("attn_pdrop", 0.1),
                                       .qkv_proj = conv("attn.c_attn"),
                                       .o_proj = conv("attn.c_proj")},
        .mlp_branch = nn::ResidualBranchSpec{nn::NormSpec{name("ln_2"), eps, nn::NormSpec::kLayer}},
        .mlp = nn::MlpSpec{.intermediate_size = config.size("n_inner", 4 * hidden_size),
                           .activation = read_activation(config, "activation_function",
                                                         kernels::Activation::kGeluTanh),
                           .up_proj = conv("mlp.c_fc"),
                           .down_proj = conv("mlp.c_proj")},
        .residual_dropout = config.probability("resid_pdrop", 0.1),
    });
  }
  return spec;
}

}  // namespace

Family gpt2() {
  return {.model_type = "gpt2",
          .architecture = "GPT2LMHeadModel",
          .summary = "GPT-2 and DistilGPT2",
          .make_spec = gpt2_spec,
          .lora_targets = {"c_attn"},
          .base_model_prefix = "transformer.",
          .buffer_suffixes = {".attn.bias", ".attn.masked_bias"},
          .depth_scaled_suffixes = {".c_proj.weight"}};
}

}  // namespace burnish::models
