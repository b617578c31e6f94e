#pragma once

#include "burnish/models/config/decoder_config.h"

/// Config readers for mixture-of-experts (MoE) layers.
namespace burnish::models {

/// A family's config keys and module names for MoE, with their defaults.
struct MoeKeys {
  struct Size {
    std::vector<const char*> keys;  // aliases: transformers accepts any of them
    std::optional<int64_t> fallback;
  };
  Size num_experts;
  Size top_k;
  Size intermediate_size;
  std::string block = "mlp";   // in checkpoints
  std::string module = "mlp";  // in transformers
  std::string router = "gate";
};

/// Replaces a layer's MLP with routed experts. The router is top-k softmax, not renormalized.
nn::MoeSpec& add_moe(nn::LayerSpec& layer, const LayerScope& at, const Fields& config,
                     const MoeKeys& keys);

/// DeepSeek-V3's MoE, from layer first_k_dense_replace on: a sigmoid router with group-limited
/// top-k and a bias for auxiliary-loss-free balancing, plus shared experts.
struct GroupedMoeDefaults {
  MoeKeys keys;
  int64_t first_k_dense = 0;
  double routed_scale = 1;
  int64_t num_groups = 1;
  int64_t topk_groups = 1;
  LayerPredicate is_dense;  // overrides first_k_dense if set
};
void add_grouped_moe(nn::DecoderSpec& spec, const Fields& config,
                     const GroupedMoeDefaults& defaults);

double read_aux_loss_coef(const Fields& config);

}  // namespace burnish::models
