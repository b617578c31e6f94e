#include "burnish/models/standard.h"

#include <array>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/models/rope_config.h"

namespace burnish::models {

using kernels::Activation;

Activation read_activation(const Fields& config, const std::string& key, Activation fallback) {
  if (!config.has(key)) return fallback;
  constexpr std::array kFunctions{
      Activation::kSilu,     Activation::kSilu,     Activation::kGelu, Activation::kGeluTanh,
      Activation::kGeluTanh, Activation::kGeluTanh, Activation::kRelu};
  return kFunctions.at(config.choice(
      key, {"silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"}));
}

int64_t read_layer_count(const Fields& config, const std::string& key,
                         std::optional<int64_t> fallback) {
  constexpr int64_t kMostLayers = 4096;
  const int64_t layers = config.size(key, fallback);
  if (layers > kMostLayers) config.fail(key, formatted("must be at most {}", kMostLayers));
  return layers;
}

std::vector<int64_t> switched_windows(const Fields& config) {
  const int64_t layers = read_layer_count(config, "num_hidden_layers");
  const bool on = config.get("use_sliding_window", false) &&
                  (config.has("sliding_window") || !config.mentions("sliding_window"));
  const int64_t window = on ? config.size("sliding_window", 4096) : 0;
  const auto first_sliding = config.get<int64_t>("max_window_layers", 28);
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (types && std::ssize(*types) != layers)
    config.fail("layer_types", "must name each layer once");

  std::vector<int64_t> windows;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool sliding = types ? (*types)[layer] != "full_attention" : layer >= first_sliding;
    if (types && sliding && ((*types)[layer] != "sliding_attention" || !on)) {
      config.fail("layer_types",
                  "may hold only full_attention, and with use_sliding_window, sliding_attention");
    }
    windows.push_back(sliding ? window : 0);
  }
  return windows;
}

nn::DecoderSpec standard_decoder(const Fields& config, const Standard& choices) {
  const int64_t width = config.size("hidden_size");
  const int64_t heads = config.size("num_attention_heads");
  const bool has_kv_default = !config.mentions("num_key_value_heads");
  const int64_t kv_heads = config.size(
      "num_key_value_heads", has_kv_default ? choices.default_kv_heads.value_or(heads) : heads);
  const int64_t head_dim =
      config.size("head_dim", choices.default_head_dim.value_or(width / heads));
  if (heads % kv_heads != 0) config.fail("num_key_value_heads", "must divide num_attention_heads");
  if (head_dim % 2 != 0) config.fail("head_dim", "must be even, for rotary positions");
  const double eps = config.positive("rms_norm_eps", 1e-6);

  nn::DecoderSpec spec{
      .vocab_size = config.size("vocab_size"),
      .width = width,
      .embedding = "model.embed_tokens",
      .rotary = read_rotary(config, head_dim, choices.default_positions),
      .final_norm = {"model.norm", eps},
      .tied_head = config.get("tie_word_embeddings", false),
  };
  if (const auto pad = config.find<int64_t>("pad_token_id")) {
    spec.padding_row = *pad < 0 ? *pad + spec.vocab_size : *pad;
  }
  const int64_t layers = read_layer_count(config, "num_hidden_layers");
  for (int64_t index = 0; index < layers; ++index) {
    const auto name = [&](const char* module) {
      return formatted("model.layers.{}.{}", index, module);
    };
    nn::LayerSpec layer{
        .attention_norm = {name("input_layernorm"), eps},
        .attention = {.heads = heads,
                      .kv_heads = kv_heads,
                      .head_dim = head_dim,
                      .scale = 1 / std::sqrt(head_dim),
                      .window = choices.windows.empty() ? 0 : choices.windows.at(index),
                      .dropout = config.probability("attention_dropout", 0),
                      .qkv = {{name("self_attn.q_proj"), name("self_attn.k_proj"),
                               name("self_attn.v_proj")},
                              choices.qkv_bias},
                      .out = {{name("self_attn.o_proj")}, choices.out_bias}},
        .mlp_norm = {name("post_attention_layernorm"), eps},
        .mlp = {.width = config.size("intermediate_size"),
                .activation = read_activation(config, "hidden_act", Activation::kSilu),
                .gated = true,
                .in = {{name("mlp.gate_proj"), name("mlp.up_proj")}, choices.mlp_bias},
                .out = {{name("mlp.down_proj")}, choices.mlp_bias}},
    };
    if (choices.head_norms) {
      layer.attention.query_norm = {name("self_attn.q_norm"), eps};
      layer.attention.key_norm = {name("self_attn.k_norm"), eps};
    }
    spec.layers.push_back(std::move(layer));
  }
  return spec;
}

}  // namespace burnish::models
