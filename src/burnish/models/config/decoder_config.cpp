#include "burnish/models/config/decoder_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "burnish/core/error.h"

namespace burnish::models {

using kernels::Activation;

Activation read_activation(const Fields& config, const std::string& key, Activation fallback) {
  if (!config.has(key)) return fallback;
  constexpr std::array kFunctions{
      Activation::kSilu,     Activation::kSilu,     Activation::kGelu, Activation::kGeluTanh,
      Activation::kGeluTanh, Activation::kGeluTanh, Activation::kRelu, Activation::kQuickGelu};
  return kFunctions.at(config.choice(key, {"silu", "swish", "gelu", "gelu_new", "gelu_fast",
                                           "gelu_pytorch_tanh", "relu", "quick_gelu"}));
}

int64_t bounded_size(const Fields& config, const std::string& key, std::optional<int64_t> fallback,
                     int64_t max_size) {
  const int64_t size = config.size(key, fallback);
  if (size > max_size) config.fail(key, formatted("must be at most {}", max_size));
  return size;
}

int64_t read_num_layers(const Fields& config, const std::string& key,
                        std::optional<int64_t> fallback) {
  return bounded_size(config, key, fallback, 4096);
}

double read_softcap(const Fields& config, const std::string& key, double fallback) {
  if (config.has(key)) return config.positive(key);
  return config.contains(key) ? 0 : fallback;
}

LayerPredicate all_but_every(int64_t period) {
  return [period](int64_t index) { return (index + 1) % period != 0; };
}

std::vector<size_t> read_layer_types(const Fields& config, const std::string& key,
                                     const std::vector<std::string>& types) {
  const auto names = config.find<std::vector<std::string>>(key);
  if (!names) return {};
  if (std::ssize(*names) != read_num_layers(config))
    config.fail(key, "must have one entry for each layer");
  std::vector<size_t> found;
  for (const std::string& name : *names) {
    found.push_back(std::ranges::find(types, name) - types.begin());
    if (found.back() == types.size()) config.fail(key, "may hold only " + joined(types, " and "));
  }
  return found;
}

std::vector<bool> layers_of_type(const Fields& config, const std::string& other,
                                 const LayerPredicate& by_default) {
  const auto types = read_layer_types(config, "layer_types", {"full_attention", other});
  std::vector<bool> found(read_num_layers(config));
  for (int64_t index = 0; index < std::ssize(found); ++index)
    found[index] = types.empty() ? by_default(index) : types[index] == 1;
  return found;
}

std::vector<bool> rope_layers(const Fields& config) {
  const int64_t layers = read_num_layers(config);
  const auto given = config.get<std::vector<int64_t>>("no_rope_layers", {});
  if (!given.empty() && std::ssize(given) < layers)
    config.fail("no_rope_layers", "must have a 1 or a 0 for each layer");
  const LayerPredicate by_default = all_but_every(config.size("no_rope_layer_interval", 4));
  std::vector<bool> found(layers);
  for (int64_t index = 0; index < layers; ++index)
    found[index] = given.empty() ? by_default(index) : given[index] != 0;
  return found;
}

int64_t read_sliding_window(const Fields& config, int64_t fallback) {
  if (config.has("sliding_window")) return config.size("sliding_window");
  return config.contains("sliding_window") ? 0 : fallback;
}

std::vector<int64_t> windows_from_layer_types(const Fields& config, int64_t window,
                                              const LayerPredicate& by_default) {
  std::vector<int64_t> windows;
  for (const bool slides : layers_of_type(config, "sliding_attention", by_default)) {
    if (slides && window == 0)
      config.fail(config.has("layer_types") ? "layer_types" : "sliding_window",
                  "leaves a sliding_attention layer with no window. Set sliding_window, and any "
                  "use_sliding_window");
    windows.push_back(slides ? window : 0);
  }
  return windows;
}

std::vector<int64_t> uniform_windows(const Fields& config, int64_t window) {
  std::vector<int64_t> windows(read_num_layers(config), window);
  return windows;
}

int64_t qwen_sliding_window(const Fields& config) {
  return config.get("use_sliding_window", false) ? read_sliding_window(config, 4096) : 0;
}

std::vector<int64_t> qwen_sliding_windows(const Fields& config) {
  const int64_t window = qwen_sliding_window(config);
  const auto first = config.get<int64_t>("max_window_layers", 28);
  return windows_from_layer_types(config, window,
                                  [=](int64_t index) { return window > 0 && index >= first; });
}

std::string layer_name(int64_t index, std::string_view module, std::string_view layers_prefix) {
  return formatted("{}.{}.{}", layers_prefix, index, module);
}

nn::MlpSpec LayerScope::mlp(const std::string& module, int64_t intermediate_size,
                            Activation activation, bool bias) const {
  return {.intermediate_size = intermediate_size,
          .activation = activation,
          .gated = true,
          .up_proj = {{name(module + ".gate_proj"), name(module + ".up_proj")}, bias},
          .down_proj = {{name(module + ".down_proj")}, bias}};
}

void for_each_layer(nn::DecoderSpec& spec,
                    const std::function<void(nn::LayerSpec&, const LayerScope&)>& edit) {
  for (int64_t index = 0; index < std::ssize(spec.layers); ++index)
    edit(spec.layers[index], {index, spec.final_norm});
}

nn::DecoderSpec standard_decoder(const Fields& config, const DecoderDefaults& defaults) {
  const int64_t hidden_size = config.size("hidden_size");
  const int64_t num_heads = config.size("num_attention_heads");
  const bool has_kv_default = !config.contains("num_key_value_heads");
  const int64_t num_kv_heads =
      config.size("num_key_value_heads",
                  has_kv_default ? defaults.num_kv_heads.value_or(num_heads) : num_heads);
  const int64_t head_dim =
      config.size(defaults.head_dim_key, defaults.head_dim.value_or(hidden_size / num_heads));
  if (num_heads % num_kv_heads != 0)
    config.fail("num_key_value_heads", "must divide num_attention_heads");

  nn::DecoderSpec spec{
      .vocab_size = config.size("vocab_size"),
      .hidden_size = hidden_size,
      .embedding = "model.embed_tokens",
      .rotaries = defaults.rotaries.empty() ? read_rotaries(config, head_dim, defaults.rope)
                                            : defaults.rotaries,
      .layers = std::vector<nn::LayerSpec>(read_num_layers(config)),
      .final_norm = nn::NormSpec{"model.norm", config.positive(defaults.eps_key, defaults.eps),
                                 defaults.norm},
      .tie_word_embeddings = config.get("tie_word_embeddings", defaults.tie_word_embeddings),
  };
  const auto given_pad = config.find<int64_t>("pad_token_id");
  if (const auto pad = config.contains("pad_token_id") ? given_pad : defaults.pad_token_id)
    spec.padding_idx = *pad < 0 ? *pad + spec.vocab_size : *pad;
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    const int64_t window = defaults.windows.empty() ? 0 : defaults.windows.at(at.index);
    layer.attention_branch.pre_norm = at.norm("input_layernorm");
    layer.attention = {
        .num_heads = num_heads,
        .num_kv_heads = num_kv_heads,
        .head_dim = head_dim,
        .v_head_dim = head_dim,
        .scale = 1 / std::sqrt(head_dim),
        .window = {window},
        .dropout = config.probability("attention_dropout", defaults.dropout),
        .qkv_proj = nn::LinearSpec{{at.name("self_attn.q_proj"), at.name("self_attn.k_proj"),
                                    at.name("self_attn.v_proj")},
                                   defaults.qkv_bias},
        .o_proj = nn::LinearSpec{{at.name("self_attn.o_proj")}, defaults.out_bias},
        .rotary = window > 0 ? spec.rotaries.size() - 1 : 0,
        .rope_interleaved = defaults.rope.interleaved};
    if (defaults.qk_norm)
      layer.attention.qk_norm = {at.norm("self_attn.q_norm"), at.norm("self_attn.k_norm")};
    layer.mlp_branch.pre_norm = at.norm("post_attention_layernorm");
    layer.mlp = at.mlp("mlp", config.size("intermediate_size", defaults.intermediate_size),
                       read_activation(config, defaults.activation_key, defaults.activation),
                       defaults.mlp_bias);
  });
  return spec;
}

}  // namespace burnish::models
