// ERNIE 4.5 MoE: GQA, and softmax-routed experts with a correction bias and shared experts. Its MTP
// layers are preserved, but not loaded.

#include "burnish/models/config/moe_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec ernie4_5_moe_spec(const Fields& config) {
  for (const char* key : {"attention_dropout", "use_bias"}) config.reject_if_set(key);
  nn::DecoderSpec spec = standard_decoder(config, {.num_kv_heads = 4,
                                                   .eps = 1e-5,
                                                   .tie_word_embeddings = true,
                                                   .pad_token_id = 0,
                                                   .rope = {131072, 5e5, true}});
  spec.router_aux_loss_coef = read_aux_loss_coef(config);
  const auto first = config.get<int64_t>("moe_layer_start_index", 1);
  const auto last = config.get<int64_t>("moe_layer_end_index", -1);
  const LayerPredicate skipped = all_but_every(config.size("moe_layer_interval", 1));
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    if (skipped(at.index) || at.index < first || (last != -1 && at.index > last)) return;
    nn::MoeSpec& experts = add_moe(layer, at, config,
                                   {{{"moe_num_experts", "num_experts"}, 64},
                                    {{"moe_k", "num_experts_per_tok"}, 6},
                                    {{"moe_intermediate_size"}, 1536}});
    experts.router.norm_topk_prob = true;
    experts.router.norm_eps = config.positive("moe_norm_min", 1e-12);
    experts.router.correction_bias = at.name("mlp.moe_statics.e_score_correction_bias");
    experts.router.correction_bias_shape = {1, experts.num_experts};
    if (config.get<int64_t>("moe_num_shared_experts", 2) == 0) return;
    layer.mlp = at.mlp("mlp.shared_experts",
                       experts.intermediate_size * config.size("moe_num_shared_experts", 2));
  });
  return spec;
}

}  // namespace

Family ernie4_5_moe() {
  return {.model_type = "ernie4_5_moe",
          .architecture = "Ernie4_5_MoeForCausalLM",
          .summary = "ERNIE 4.5, MoE",
          .make_spec = ernie4_5_moe_spec,
          .renames = {{".gate.moe_statics.", ".moe_statics."}},
          .preserved_prefixes = {"model.mtp_"},
          .lora_targets_experts = true};
}

}  // namespace burnish::models
