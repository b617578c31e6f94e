#pragma once

#include "burnish/models/standard.h"

/// Readers for the config of experts.
namespace burnish::models {

/// A family's keys, each with its default.
struct Mixture {
  struct Size {
    std::vector<const char*> keys;  // transformers takes any of them
    std::optional<int64_t> fallback;
  };
  Size count;
  Size top_k;
  Size width;
  std::string block = "mlp";   // in checkpoints
  std::string module = "mlp";  // in transformers
  std::string router = "gate";
};

/// Replaces a layer's MLP by experts, with a softmax router whose weights are not normalised.
nn::ExpertsSpec& give_experts(nn::LayerSpec& layer, const Place& at, const Fields& config,
                              const Mixture& keys);

/// The same with a sigmoid router that has a bias and chooses among groups, beside shared experts.
/// It is for the layers from first_k_dense_replace on.
struct Grouped {
  Mixture keys;
  int64_t dense_layers = 0;
  double scale = 1;
  int64_t groups = 1;
  int64_t top_groups = 1;
  LayerRule is_dense;  // if another field decides
};
void give_grouped_experts(nn::DecoderSpec& spec, const Fields& config, const Grouped& defaults);

double read_balance_weight(const Fields& config);

}  // namespace burnish::models
