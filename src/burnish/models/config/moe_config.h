#pragma once

#include "burnish/models/config/decoder_config.h"

/// Readers for the config of experts.
namespace burnish::models {

/// A family's keys, each with its default.
struct MoeKeys {
  struct Size {
    std::vector<const char*> keys;  // transformers takes any of them
    std::optional<int64_t> fallback;
  };
  Size num_experts;
  Size top_k;
  Size intermediate_size;
  std::string block = "mlp";   // in checkpoints
  std::string module = "mlp";  // in transformers
  std::string router = "gate";
};

/// Replaces a layer's MLP by experts, with a softmax router whose weights are not normalised.
nn::MoeSpec& add_moe(nn::LayerSpec& layer, const LayerScope& at, const Fields& config,
                     const MoeKeys& keys);

/// The same with a sigmoid router that has a bias and chooses among groups, beside shared experts.
/// It is for the layers from first_k_dense_replace on.
struct GroupedMoeDefaults {
  MoeKeys keys;
  int64_t first_k_dense = 0;
  double routed_scale = 1;
  int64_t num_groups = 1;
  int64_t topk_groups = 1;
  LayerPredicate is_dense;  // if another field decides
};
void add_grouped_moe(nn::DecoderSpec& spec, const Fields& config,
                     const GroupedMoeDefaults& defaults);

double read_aux_loss_coef(const Fields& config);

}  // namespace burnish::models
