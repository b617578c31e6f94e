#include <algorithm>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_qwen2_moe(const Fields& config) {
  const int64_t window = switched_window(config);
  const auto end = config.get<int64_t>("max_window_layers", 28);
  const auto slides = [=](int64_t index) { return window > 0 && index % 2 == 0 && index < end; };
  nn::DecoderSpec spec =
      standard_decoder(config, {.qkv_bias = config.get("qkv_bias", true),
                                .kv_heads = 16,
                                .rope = {32768},
                                .windows = windows_by_type(config, window, slides)});
  give_qwen2_moe_experts(
      spec, config,
      {{{"num_experts"}, 60}, {{"num_experts_per_tok"}, 4}, {{"moe_intermediate_size"}, 1408}},
      config.get("norm_topk_prob", false), 5632);
  return spec;
}

}  // namespace

void give_qwen2_moe_experts(nn::DecoderSpec& spec, const Fields& config, const Mixture& keys,
                            bool normalises, std::optional<int64_t> shared_width) {
  spec.balance_weight = read_balance_weight(config);
  const auto dense = config.get<std::vector<int64_t>>("mlp_only_layers", {});
  const LayerRule skipped = all_but_each(config.size("decoder_sparse_step", 1));
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    if (skipped(at.index) || std::ranges::count(dense, at.index) > 0) return;
    give_experts(layer, at, config, keys).router.normalises = normalises;
    if (!shared_width) return;
    layer.mlp =
        at.mlp("mlp.shared_expert", config.size("shared_expert_intermediate_size", shared_width));
    layer.mlp.share = at.name("mlp.shared_expert_gate");
  });
}

Family qwen2_moe() {
  return {.model_type = "qwen2_moe",
          .architecture = "Qwen2MoeForCausalLM",
          .summary = "Qwen1.5-MoE, Qwen2-57B-A14B",
          .describe = describe_qwen2_moe,
          .targets_reach_experts = true};
}

}  // namespace burnish::models
