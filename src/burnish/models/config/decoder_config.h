#pragma once

#include <functional>
#include <vector>

#include "burnish/models/config/rope_config.h"
#include "burnish/models/family.h"

/// Readers for the parts of config.json that families share.
namespace burnish::models {

/// How a family departs from the commonest layout: RMSNorm, rotary positions, grouped queries and a
/// gated MLP, under the names "model.layers.N.self_attn.q_proj" and so on.
struct DecoderDefaults {
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  nn::NormSpec::Kind norm = nn::NormSpec::kRms;
  const char* eps_key = "rms_norm_eps";
  const char* head_dim_key = "head_dim";
  const char* activation_key = "hidden_act";
  // For what a config leaves out.
  std::optional<int64_t> head_dim;      // else the width over the heads
  std::optional<int64_t> num_kv_heads;  // else one for each head
  std::optional<int64_t> intermediate_size;
  double eps = 1e-6;
  double dropout = 0;
  ops::Activation activation = ops::Activation::kSilu;
  bool tie_word_embeddings = false;
  std::optional<int64_t> pad_token_id;
  RopeDefaults rope;
  std::vector<nn::Rotary> rotaries;  // if the family reads them itself
  std::vector<int64_t> windows;      // by layer; empty for none
};

nn::DecoderSpec standard_decoder(const Fields& config, const DecoderDefaults& choices);

std::string layer_name(int64_t index, std::string_view module,
                       std::string_view list = "model.layers");

/// One layer of a standard decoder, for a family to change.
struct LayerScope {
  int64_t index;
  const nn::NormSpec& model_norm;
  const char* layers_prefix = "model.layers";

  [[nodiscard]] std::string name(std::string_view module) const {
    return layer_name(index, module, layers_prefix);
  }
  /// Of the same kind as the model's others.
  [[nodiscard]] nn::NormSpec norm(std::string_view module) const {
    return {name(module), model_norm.eps, model_norm.kind};
  }
  [[nodiscard]] nn::MlpSpec mlp(const std::string& module, int64_t width,
                                ops::Activation activation = ops::Activation::kSilu,
                                bool bias = false) const;
};
void for_each_layer(nn::DecoderSpec& spec,
                    const std::function<void(nn::LayerSpec&, const LayerScope&)>& change);

using LayerPredicate = std::function<bool(int64_t index)>;
/// True but for each `period`th layer.
LayerPredicate all_but_every(int64_t period);
/// Each layer's place among `kinds`, or nothing if the config has no such list.
std::vector<size_t> read_layer_types(const Fields& config, const std::string& key,
                                     const std::vector<std::string>& kinds);
/// Which layers `layer_types` gives the type `other`, as against full_attention.
std::vector<bool> layers_of_type(const Fields& config, const std::string& other,
                                 const LayerPredicate& by_default);
/// Which layers `no_rope_layers` or `no_rope_layer_interval` gives rotary positions.
std::vector<bool> rope_layers(const Fields& config);

/// `sliding_window`, which is 0 if it is null.
int64_t read_sliding_window(const Fields& config, int64_t fallback);
/// The window for the layers of the type sliding_attention, and 0 for the others.
std::vector<int64_t> windows_from_layer_types(const Fields& config, int64_t window,
                                              const LayerPredicate& by_default);
/// One window for all layers.
std::vector<int64_t> uniform_windows(const Fields& config, int64_t window);
/// The window, if use_sliding_window is on.
int64_t qwen_sliding_window(const Fields& config);
/// That for the layers from max_window_layers on, unless there are layer_types.
std::vector<int64_t> qwen_sliding_windows(const Fields& config);

ops::Activation read_activation(const Fields& config, const std::string& key,
                                ops::Activation fallback);
/// A soft cap, which is 0 if it is null.
double read_softcap(const Fields& config, const std::string& key, double fallback);

/// A size that is bounded, so that products of several cannot overflow.
int64_t bounded_size(const Fields& config, const std::string& key, std::optional<int64_t> fallback,
                     int64_t most = 1024);
/// A layer count, bounded so that a damaged config cannot exhaust memory.
int64_t read_num_layers(const Fields& config, const std::string& key = "num_hidden_layers",
                        std::optional<int64_t> fallback = {});

}  // namespace burnish::models
