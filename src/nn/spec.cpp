#include "burnish/nn/spec.h"

#include <algorithm>

namespace burnish::nn {

int64_t AttentionSpec::cache_width() const {
  const int64_t index = indexer ? indexer->keys.cache_width() : 0;
  if (latent) return latent->rotary_dim + latent->rank + index;
  if (compressed) {  // in whole keys
    const int64_t rest =
        index + (compressed->compressor ? compressed->compressor->cache_width() : 0);
    return (1 + (rest + head_dim - 1) / head_dim) * head_dim;
  }
  return is_recurrent() ? 0 : kv_heads * (head_dim + value_dim);
}

int64_t AttentionSpec::state_size() const {
  const int64_t recent =
      delta ? (delta->taps - 1) * (2 * kv_heads * head_dim + heads * value_dim) : 0;
  return is_recurrent() ? heads * head_dim * value_dim + recent : 0;
}

const ExpertsSpec* DecoderSpec::experts() const {
  for (const LayerSpec& layer : layers) {
    if (layer.experts) return &*layer.experts;
  }
  return nullptr;
}

std::vector<std::string> DecoderSpec::indexer_modules() const {
  std::vector<std::string> names;
  for (const LayerSpec& layer : layers) {
    const auto& indexer = layer.attention.indexer;
    if (!indexer) continue;
    for (const LinearSpec* linear : {&indexer->query, &indexer->weights, &indexer->keys.in})
      names.insert(names.end(), linear->names.begin(), linear->names.end());
  }
  return names;
}

bool DecoderSpec::has_router_bias() const {
  return std::ranges::any_of(layers, [](const LayerSpec& layer) {
    return layer.experts && !layer.experts->router.bias.empty() && !layer.picture_experts;
  });
}

std::optional<int64_t> DecoderSpec::most_unpicked() const {
  for (const LayerSpec& layer : layers) {
    if (const auto& indexer = layer.attention.indexer)
      return (indexer->top_k + 1) * indexer->keys.rate - 1;
  }
  return {};
}

int64_t DecoderSpec::predictors() const {
  return std::ranges::count_if(layers,
                               [](const LayerSpec& layer) { return layer.predictor.has_value(); });
}

}  // namespace burnish::nn
