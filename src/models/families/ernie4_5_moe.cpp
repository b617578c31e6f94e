#include "burnish/models/mixture.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_ernie4_5_moe(const Fields& config) {
  for (const char* key : {"attention_dropout", "use_bias"}) config.refuse_if_set(key);
  nn::DecoderSpec spec = standard_decoder(
      config,
      {.kv_heads = 4, .eps = 1e-5, .tied = true, .padding = 0, .rope = {131072, 5e5, true}});
  spec.balance_weight = read_balance_weight(config);
  const auto first = config.get<int64_t>("moe_layer_start_index", 1);
  const auto last = config.get<int64_t>("moe_layer_end_index", -1);
  const LayerRule skipped = all_but_each(config.size("moe_layer_interval", 1));
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    if (skipped(at.index) || at.index < first || (last != -1 && at.index > last)) return;
    nn::ExpertsSpec& experts = give_experts(layer, at, config,
                                            {{{"moe_num_experts", "num_experts"}, 64},
                                             {{"moe_k", "num_experts_per_tok"}, 6},
                                             {{"moe_intermediate_size"}, 1536}});
    experts.router.normalises = true;
    experts.router.least_sum = config.positive("moe_norm_min", 1e-12);
    experts.router.bias = at.name("mlp.moe_statics.e_score_correction_bias");
    experts.router.bias_shape = {1, experts.count};
    if (config.get<int64_t>("moe_num_shared_experts", 2) == 0) return;
    layer.mlp =
        at.mlp("mlp.shared_experts", experts.width * config.size("moe_num_shared_experts", 2));
  });
  return spec;
}

}  // namespace

Family ernie4_5_moe() {
  return {.model_type = "ernie4_5_moe",
          .architecture = "Ernie4_5_MoeForCausalLM",
          .summary = "ERNIE 4.5, with experts",
          .describe = describe_ernie4_5_moe,
          .renames = {{".gate.moe_statics.", ".moe_statics."}},
          .left_out = {"model.mtp_"},
          .targets_reach_experts = true};
}

}  // namespace burnish::models
