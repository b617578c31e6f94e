#include "burnish/nn/spec.h"

#include <algorithm>

namespace burnish::nn {

int64_t AttentionSpec::cache_width() const {
  const int64_t index = indexer ? indexer->keys.cache_width() : 0;
  if (mla) return mla->qk_rope_head_dim + mla->kv_lora_rank + index;
  if (compressed) {  // in whole keys
    const int64_t rest =
        index + (compressed->compressor ? compressed->compressor->cache_width() : 0);
    return (1 + (rest + head_dim - 1) / head_dim) * head_dim;
  }
  return is_recurrent() ? 0 : num_kv_heads * (head_dim + v_head_dim);
}

int64_t AttentionSpec::state_size() const {
  const int64_t recent = gated_delta_net
                             ? (gated_delta_net->conv_kernel_size - 1) *
                                   (2 * num_kv_heads * head_dim + num_heads * v_head_dim)
                             : 0;
  return is_recurrent() ? num_heads * head_dim * v_head_dim + recent : 0;
}

const MoeSpec* DecoderSpec::experts() const {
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
    for (const LinearSpec* linear :
         {&indexer->q_b_proj, &indexer->weights_proj, &indexer->keys.projection})
      names.insert(names.end(), linear->names.begin(), linear->names.end());
  }
  return names;
}

bool DecoderSpec::has_router_bias() const {
  return std::ranges::any_of(layers, [](const LayerSpec& layer) {
    return layer.experts && !layer.experts->router.correction_bias.empty() && !layer.image_experts;
  });
}

std::optional<int64_t> DecoderSpec::max_dense_length() const {
  for (const LayerSpec& layer : layers) {
    if (const auto& indexer = layer.attention.indexer)
      return (indexer->top_k + 1) * indexer->keys.compress_rate - 1;
  }
  return {};
}

int64_t DecoderSpec::num_mtp_layers() const {
  return std::ranges::count_if(layers,
                               [](const LayerSpec& layer) { return layer.mtp.has_value(); });
}

}  // namespace burnish::nn
