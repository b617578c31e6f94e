#pragma once

#include "burnish/models/config/moe_config.h"
#include "burnish/models/config/vision_config.h"

/// Builders that families share. Each is defined in the file of the family that it is named for.
namespace burnish::models {

/// Pre- and post-norms, sliding windows where `is_sliding` holds, and a soft cap on the logits.
nn::DecoderSpec gemma2_decoder(const Fields& config, DecoderDefaults defaults,
                               const LayerPredicate& is_sliding, double logit_cap);
nn::DecoderSpec olmo2_decoder(const Fields& config, DecoderDefaults defaults);
/// If `is_dense` is empty, first_k_dense_replace selects the dense layers.
nn::DecoderSpec deepseek_v3_decoder(const Fields& config, const LayerPredicate& is_dense);
/// The sizes of a sparse-attention indexer. The caller names its modules. Rejects attention
/// dropout.
nn::IndexerSpec deepseek_v32_indexer(const Fields& config, int64_t top_k, int64_t rotary_dim);
nn::DecoderSpec mixtral_decoder(const Fields& config);
/// MoE in the layers that mlp_only_layers and decoder_sparse_step select, with an optional shared
/// expert.
void add_qwen2_moe(nn::DecoderSpec& spec, const Fields& config, const MoeKeys& keys,
                   bool norm_topk_prob, std::optional<int64_t> shared_expert_size);
/// Gated DeltaNet interleaved with gated attention. The MLPs are dense.
nn::DecoderSpec qwen3_next_decoder(const Fields& config, int64_t num_kv_heads, bool by_key_head);
Family gemma3_text();
Family idefics3();
Family llama();
std::vector<int64_t> qwen2_5_vl_image_token_ids(const Fields& config);
nn::DecoderSpec qwen3_vl_decoder(const Fields& text, DecoderDefaults defaults);
nn::DecoderSpec qwen3_vl_with_vision(nn::DecoderSpec spec, const Fields& config);

}  // namespace burnish::models
