#pragma once

#include <functional>
#include <vector>

#include "burnish/models/config/rope_config.h"
#include "burnish/models/family.h"

/// Readers for the parts of config.json that families share.
namespace burnish::models {

/// How a family differs from the Llama architecture: RMSNorm, RoPE, grouped-query attention (GQA)
/// and a gated MLP, named "model.layers.N.self_attn.q_proj" and so on.
struct DecoderDefaults {
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  nn::NormSpec::Kind norm = nn::NormSpec::kRms;
  const char* eps_key = "rms_norm_eps";
  const char* head_dim_key = "head_dim";
  const char* activation_key = "hidden_act";
  // Defaults for fields that config.json omits.
  std::optional<int64_t> head_dim;      // default: hidden_size / num_heads
  std::optional<int64_t> num_kv_heads;  // default: num_heads, which is multi-head attention
  std::optional<int64_t> intermediate_size;
  double eps = 1e-6;
  double dropout = 0;
  ops::Activation activation = ops::Activation::kSilu;
  bool tie_word_embeddings = false;
  std::optional<int64_t> pad_token_id;
  RopeDefaults rope;
  std::vector<nn::Rotary> rotaries;  // set if the family parses RoPE itself
  std::vector<int64_t> windows;      // each layer's sliding window; empty for full attention
};

nn::DecoderSpec standard_decoder(const Fields& config, const DecoderDefaults& defaults);

std::string layer_name(int64_t index, std::string_view module,
                       std::string_view layers_prefix = "model.layers");

/// Builds the module names and specs of one decoder layer.
struct LayerScope {
  int64_t index;
  const nn::NormSpec& model_norm;
  const char* layers_prefix = "model.layers";

  [[nodiscard]] std::string name(std::string_view module) const {
    return layer_name(index, module, layers_prefix);
  }
  /// A norm with the model's kind and epsilon.
  [[nodiscard]] nn::NormSpec norm(std::string_view module) const {
    return {name(module), model_norm.eps, model_norm.kind};
  }
  [[nodiscard]] nn::MlpSpec mlp(const std::string& module, int64_t intermediate_size,
                                ops::Activation activation = ops::Activation::kSilu,
                                bool bias = false) const;
};
void for_each_layer(nn::DecoderSpec& spec,
                    const std::function<void(nn::LayerSpec&, const LayerScope&)>& edit);

using LayerPredicate = std::function<bool(int64_t index)>;
/// False for every `period`th layer.
LayerPredicate all_but_every(int64_t period);
/// For each layer, the index in `types` of its entry in the list `key`. Empty if `key` is absent.
std::vector<size_t> read_layer_types(const Fields& config, const std::string& key,
                                     const std::vector<std::string>& types);
/// Which layers have the type `other` in `layer_types`, rather than full_attention.
std::vector<bool> layers_of_type(const Fields& config, const std::string& other,
                                 const LayerPredicate& by_default);
/// Which layers use RoPE, from `no_rope_layers` or `no_rope_layer_interval`. The rest are NoPE.
std::vector<bool> rope_layers(const Fields& config);

/// `sliding_window`, or 0 if it is null.
int64_t read_sliding_window(const Fields& config, int64_t fallback);
/// `window` for sliding_attention layers, and 0 for the others.
std::vector<int64_t> windows_from_layer_types(const Fields& config, int64_t window,
                                              const LayerPredicate& by_default);
std::vector<int64_t> uniform_windows(const Fields& config, int64_t window);
/// The sliding window, or 0 unless use_sliding_window is set.
int64_t qwen_sliding_window(const Fields& config);
/// Applies that window from layer max_window_layers on. `layer_types` takes precedence.
std::vector<int64_t> qwen_sliding_windows(const Fields& config);

ops::Activation read_activation(const Fields& config, const std::string& key,
                                ops::Activation fallback);
/// A logit soft cap, or 0 if the field is null.
double read_softcap(const Fields& config, const std::string& key, double fallback);

/// A size with an upper bound, so that a product of several cannot overflow.
int64_t bounded_size(const Fields& config, const std::string& key, std::optional<int64_t> fallback,
                     int64_t max_size = 1024);
/// Bounded, so that a corrupt config cannot exhaust memory.
int64_t read_num_layers(const Fields& config, const std::string& key = "num_hidden_layers",
                        std::optional<int64_t> fallback = {});

}  // namespace burnish::models
