#pragma once

#include <vector>

#include "burnish/models/family.h"

/// Readers for the parts of config.json that families share.
namespace burnish::models {

/// How a family departs from the commonest layout: RMSNorm, rotary positions, grouped queries and a
/// gated MLP, under the names "model.layers.N.self_attn.q_proj" and so on.
struct Standard {
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  std::optional<int64_t> default_head_dim;  // else the width over the heads
  std::optional<int64_t> default_kv_heads;  // else one for each head
  int64_t default_positions = 0;
  std::vector<int64_t> windows;  // by layer; empty for none
};

nn::DecoderSpec standard_decoder(const Fields& config, const Standard& choices);

/// Reads use_sliding_window, sliding_window, max_window_layers and layer_types.
std::vector<int64_t> switched_windows(const Fields& config);

kernels::Activation read_activation(const Fields& config, const std::string& key,
                                    kernels::Activation fallback);

/// A layer count, bounded so that a damaged config cannot exhaust memory.
int64_t read_layer_count(const Fields& config, const std::string& key,
                         std::optional<int64_t> fallback = {});

}  // namespace burnish::models
