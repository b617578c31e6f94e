#include <cmath>

#include "burnish/core/error.h"
#include "burnish/models/standard.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_gpt2(const Fields& config) {
  // transformers takes the common name of a size in place of this family's own.
  const auto key = [&](const char* common, const char* own) {
    return config.has(common) ? common : own;
  };
  const int64_t width = config.size(key("hidden_size", "n_embd"), 768);
  const int64_t heads = config.size(key("num_attention_heads", "n_head"), 12);
  if (width % heads != 0) config.fail("n_head", "must divide n_embd");
  const int64_t head_dim = width / heads;
  const double eps = config.positive("layer_norm_epsilon", 1e-5);

  nn::DecoderSpec spec{
      .vocab_size = config.size("vocab_size", 50257),
      .width = width,
      .embedding = "transformer.wte",
      .embedding_dropout = config.probability("embd_pdrop", 0.1),
      .position_embedding = "transformer.wpe",
      .learned_positions = config.size(key("max_position_embeddings", "n_positions"), 1024),
      .final_norm = nn::NormSpec{"transformer.ln_f", eps, nn::NormSpec::kLayer},
      .tied_head = config.get("tie_word_embeddings", true),
  };
  const int64_t layers = read_layer_count(config, key("num_hidden_layers", "n_layer"), 12);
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
        .attention_branch = nn::BranchSpec{nn::NormSpec{name("ln_1"), eps, nn::NormSpec::kLayer}},
        .attention = nn::AttentionSpec{.heads = heads,
                                       .kv_heads = heads,
                                       .head_dim = head_dim,
                                       .value_dim = head_dim,
                                       .scale = scale,
                                       .dropout = config.probability("attn_pdrop", 0.1),
                                       .qkv = conv("attn.c_attn"),
                                       .out = conv("attn.c_proj")},
        .mlp_branch = nn::BranchSpec{nn::NormSpec{name("ln_2"), eps, nn::NormSpec::kLayer}},
        .mlp = nn::MlpSpec{.width = config.size("n_inner", 4 * width),
                           .activation = read_activation(config, "activation_function",
                                                         kernels::Activation::kGeluTanh),
                           .in = conv("mlp.c_fc"),
                           .out = conv("mlp.c_proj")},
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
          .describe = describe_gpt2,
          .lora_targets = {"c_attn"},
          .prefix = "transformer.",
          .buffers = {".attn.bias", ".attn.masked_bias"},
          .scaled_by_depth = {".c_proj.weight"}};
}

}  // namespace burnish::models
