// DeepSeek-V3.2: V3 with DeepSeek Sparse Attention (DSA), in which an indexer selects the top-k
// keys that each MLA query attends to.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec deepseek_v32_spec(const Fields& config) {
  static_cast<void>(
      read_layer_types(config, "layer_types", {"indexed_attention", "deepseek_sparse_attention"}));
  const auto mlp_types = read_layer_types(config, "mlp_layer_types", {"dense", "sparse"});
  nn::DecoderSpec spec = deepseek_v3_decoder(
      config,
      mlp_types.empty() ? LayerPredicate() : [&](int64_t index) { return mlp_types[index] == 0; });
  const nn::AttentionSpec& first = spec.layers[0].attention;
  if (first.mla->q_lora_rank == 0) config.fail("q_lora_rank", "is needed by the indexer. Set it");
  if (!first.rope_interleaved)
    config.fail("rope_interleave", "is not supported. Use a model in which it is true");
  config.reject_if_set("mlp_bias");
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    nn::IndexerSpec indexer = deepseek_v32_indexer(config, 2048, first.mla->qk_rope_head_dim);
    indexer.q_b_proj = {{at.name("self_attn.indexer.wq_b")}};
    indexer.weights_proj = {{at.name("self_attn.indexer.weights_proj")}};
    indexer.keys.projection = {{at.name("self_attn.indexer.wk")}};
    indexer.keys.norm = {at.name("self_attn.indexer.k_norm"), 1e-6, nn::NormSpec::kLayer};
    layer.attention.indexer = indexer;
  });
  return spec;
}

}  // namespace

nn::IndexerSpec deepseek_v32_indexer(const Fields& config, int64_t top_k, int64_t rotary_dim) {
  config.reject_if_set("attention_dropout");
  const int64_t size = config.size("index_head_dim", 128);
  if (size < rotary_dim) config.fail("index_head_dim", "must be at least qk_rope_head_dim");
  return {.num_heads = config.size("index_n_heads", 64),
          .top_k = config.size("index_topk", top_k),
          .keys = {.rope = {size}}};
}

Family deepseek_v32() {
  return {.model_type = "deepseek_v32",
          .architecture = "DeepseekV32ForCausalLM",
          .summary = "DeepSeek-V3.2",
          .make_spec = deepseek_v32_spec,
          .lora_targets = {"kv_b_proj", "o_proj"},
          .has_mtp_layers = true,
          .lora_targets_experts = true};
}

}  // namespace burnish::models
