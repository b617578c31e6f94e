#include "burnish/models/standard.h"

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

int64_t small_size(const Fields& config, const std::string& key, std::optional<int64_t> fallback,
                   int64_t most) {
  const int64_t size = config.size(key, fallback);
  if (size > most) config.fail(key, formatted("must be at most {}", most));
  return size;
}

int64_t read_layer_count(const Fields& config, const std::string& key,
                         std::optional<int64_t> fallback) {
  return small_size(config, key, fallback, 4096);
}

double read_cap(const Fields& config, const std::string& key, double fallback) {
  if (config.has(key)) return config.positive(key);
  return config.mentions(key) ? 0 : fallback;
}

LayerRule all_but_each(int64_t period) {
  return [period](int64_t index) { return (index + 1) % period != 0; };
}

std::vector<size_t> read_layer_kinds(const Fields& config, const std::string& key,
                                     const std::vector<std::string>& kinds) {
  const auto names = config.find<std::vector<std::string>>(key);
  if (!names) return {};
  if (std::ssize(*names) != read_layer_count(config)) config.fail(key, "must name each layer once");
  std::vector<size_t> found;
  for (const std::string& name : *names) {
    found.push_back(std::ranges::find(kinds, name) - kinds.begin());
    if (found.back() == kinds.size()) config.fail(key, "may hold only " + joined(kinds, " and "));
  }
  return found;
}

std::vector<bool> layers_of_type(const Fields& config, const std::string& other,
                                 const LayerRule& by_default) {
  const auto kinds = read_layer_kinds(config, "layer_types", {"full_attention", other});
  std::vector<bool> found(read_layer_count(config));
  for (int64_t index = 0; index < std::ssize(found); ++index)
    found[index] = kinds.empty() ? by_default(index) : kinds[index] == 1;
  return found;
}

std::vector<bool> layers_that_rotate(const Fields& config) {
  const int64_t layers = read_layer_count(config);
  const auto given = config.get<std::vector<int64_t>>("no_rope_layers", {});
  if (!given.empty() && std::ssize(given) < layers)
    config.fail("no_rope_layers", "must have a 1 or a 0 for each layer");
  const LayerRule by_default = all_but_each(config.size("no_rope_layer_interval", 4));
  std::vector<bool> found(layers);
  for (int64_t index = 0; index < layers; ++index)
    found[index] = given.empty() ? by_default(index) : given[index] != 0;
  return found;
}

int64_t read_window(const Fields& config, int64_t fallback) {
  if (config.has("sliding_window")) return config.size("sliding_window");
  return config.mentions("sliding_window") ? 0 : fallback;
}

std::vector<int64_t> windows_by_type(const Fields& config, int64_t window,
                                     const LayerRule& by_default) {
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

std::vector<int64_t> same_windows(const Fields& config, int64_t window) {
  std::vector<int64_t> windows(read_layer_count(config), window);
  return windows;
}

int64_t switched_window(const Fields& config) {
  return config.get("use_sliding_window", false) ? read_window(config, 4096) : 0;
}

std::vector<int64_t> switched_windows(const Fields& config) {
  const int64_t window = switched_window(config);
  const auto first = config.get<int64_t>("max_window_layers", 28);
  return windows_by_type(config, window,
                         [=](int64_t index) { return window > 0 && index >= first; });
}

std::string layer_name(int64_t index, std::string_view module, std::string_view list) {
  return formatted("{}.{}.{}", list, index, module);
}

nn::MlpSpec Place::mlp(const std::string& module, int64_t width, Activation activation,
                       bool bias) const {
  return {.width = width,
          .activation = activation,
          .gated = true,
          .in = {{name(module + ".gate_proj"), name(module + ".up_proj")}, bias},
          .out = {{name(module + ".down_proj")}, bias}};
}

void for_each_layer(nn::DecoderSpec& spec,
                    const std::function<void(nn::LayerSpec&, const Place&)>& change) {
  for (int64_t index = 0; index < std::ssize(spec.layers); ++index)
    change(spec.layers[index], {index, spec.final_norm});
}

nn::DecoderSpec standard_decoder(const Fields& config, const Standard& choices) {
  const int64_t width = config.size("hidden_size");
  const int64_t heads = config.size("num_attention_heads");
  const bool has_kv_default = !config.mentions("num_key_value_heads");
  const int64_t kv_heads =
      config.size("num_key_value_heads", has_kv_default ? choices.kv_heads.value_or(heads) : heads);
  const int64_t head_dim =
      config.size(choices.head_dim_key, choices.head_dim.value_or(width / heads));
  if (heads % kv_heads != 0) config.fail("num_key_value_heads", "must divide num_attention_heads");

  nn::DecoderSpec spec{
      .vocab_size = config.size("vocab_size"),
      .width = width,
      .embedding = "model.embed_tokens",
      .rotaries = choices.rotaries.empty() ? read_rotaries(config, head_dim, choices.rope)
                                           : choices.rotaries,
      .layers = std::vector<nn::LayerSpec>(read_layer_count(config)),
      .final_norm =
          nn::NormSpec{"model.norm", config.positive(choices.eps_key, choices.eps), choices.norm},
      .tied_head = config.get("tie_word_embeddings", choices.tied),
  };
  const auto given_pad = config.find<int64_t>("pad_token_id");
  if (const auto pad = config.mentions("pad_token_id") ? given_pad : choices.padding)
    spec.padding_row = *pad < 0 ? *pad + spec.vocab_size : *pad;
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    const int64_t window = choices.windows.empty() ? 0 : choices.windows.at(at.index);
    layer.attention_branch.before = at.norm("input_layernorm");
    layer.attention = {
        .heads = heads,
        .kv_heads = kv_heads,
        .head_dim = head_dim,
        .value_dim = head_dim,
        .scale = 1 / std::sqrt(head_dim),
        .reach = {window},
        .dropout = config.probability("attention_dropout", choices.dropout),
        .qkv = nn::LinearSpec{{at.name("self_attn.q_proj"), at.name("self_attn.k_proj"),
                               at.name("self_attn.v_proj")},
                              choices.qkv_bias},
        .out = nn::LinearSpec{{at.name("self_attn.o_proj")}, choices.out_bias},
        .rotary = window > 0 ? spec.rotaries.size() - 1 : 0,
        .interleaved = choices.rope.interleaved};
    if (choices.head_norms)
      layer.attention.norms = {at.norm("self_attn.q_norm"), at.norm("self_attn.k_norm")};
    layer.mlp_branch.before = at.norm("post_attention_layernorm");
    layer.mlp = at.mlp("mlp", config.size("intermediate_size", choices.mlp_width),
                       read_activation(config, choices.activation_key, choices.activation),
                       choices.mlp_bias);
  });
  return spec;
}

}  // namespace burnish::models
