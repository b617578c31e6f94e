#pragma once

#include "burnish/models/config/moe_config.h"
#include "burnish/models/config/vision_config.h"

/// What one family takes from another. Each is defined in the file of the family that it names.
namespace burnish::models {

/// With norms after the blocks too, windows where the rule has them, and a cap on the logits.
nn::DecoderSpec gemma2_decoder(const Fields& config, DecoderDefaults choices,
                               const LayerPredicate& slides, double logit_cap);
nn::DecoderSpec olmo2_decoder(const Fields& config, DecoderDefaults choices);
/// With no rule, first_k_dense_replace says which layers have no experts.
nn::DecoderSpec deepseek_v3_decoder(const Fields& config, const LayerPredicate& is_dense);
/// The sizes of an indexer, for a family to name its parts. It refuses attention dropout.
nn::IndexerSpec deepseek_v32_indexer(const Fields& config, int64_t top_k, int64_t rotary_dim);
nn::DecoderSpec mixtral_decoder(const Fields& config);
/// With the layers that mlp_only_layers and decoder_sparse_step leave, and any shared expert.
void add_qwen2_moe(nn::DecoderSpec& spec, const Fields& config, const MoeKeys& keys,
                   bool normalises, std::optional<int64_t> shared_width);
/// Gated attention and the gated delta rule in turn, with MLPs.
nn::DecoderSpec qwen3_next_decoder(const Fields& config, int64_t kv_heads, bool by_key_head);
Family gemma3_text();
Family llama();
std::vector<int64_t> qwen2_5_vl_placeholders(const Fields& config);
nn::DecoderSpec qwen3_vl_decoder(const Fields& text, DecoderDefaults choices);
nn::DecoderSpec qwen3_vl_with_vision(nn::DecoderSpec spec, const Fields& config);

}  // namespace burnish::models
