#include "burnish/nn/spec.h"

#include <algorithm>

#include "burnish/nn/attention/mixer_kind.h"

namespace burnish::nn {

const MixerKind& AttentionSpec::kind() const {
  if (gated_delta_net) return gated_delta_net_kind();
  if (lightning) return lightning_attention_kind();
  if (compressed) return compressed_attention_kind();
  if (mla) return mla_kind();
  return gqa_kind();
}

int64_t AttentionSpec::output_size() const { return kind().output_size(*this); }

int64_t AttentionSpec::cache_width() const { return kind().cache_width(*this); }

int64_t AttentionSpec::state_size() const { return kind().state_size(*this); }

std::string_view AttentionSpec::layer_type() const { return kind().layer_type(*this); }

bool AttentionSpec::can_share_prefix(int64_t length) const {
  return kind().can_share_prefix(*this, length);
}

bool AttentionSpec::supports_prefix_tuning() const { return kind().supports_prefix_tuning(*this); }

const MoeSpec* DecoderSpec::experts() const {
  for (const LayerSpec& layer : layers) {
    if (layer.experts) return &*layer.experts;
  }
  return nullptr;
}

std::vector<std::string> DecoderSpec::untrained_modules() const {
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
