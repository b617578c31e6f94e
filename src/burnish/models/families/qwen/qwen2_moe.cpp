// Qwen2 MoE: Qwen2 with softmax-routed experts and a sigmoid-gated shared expert.

#include <algorithm>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen2_moe_spec(const Fields& config) {
  const int64_t window = qwen_sliding_window(config);
  const auto end = config.get<int64_t>("max_window_layers", 28);
  const auto is_sliding = [=](int64_t index) {
    return window > 0 && index % 2 == 0 && index < end;
  };
  nn::DecoderSpec spec =
      standard_decoder(config, {.qkv_bias = config.get("qkv_bias", true),
                                .num_kv_heads = 16,
                                .rope = {32768},
                                .windows = windows_from_layer_types(config, window, is_sliding)});
  add_qwen2_moe(
      spec, config,
      {{{"num_experts"}, 60}, {{"num_experts_per_tok"}, 4}, {{"moe_intermediate_size"}, 1408}},
      config.get("norm_topk_prob", false), 5632);
  return spec;
}

}  // namespace

void add_qwen2_moe(nn::DecoderSpec& spec, const Fields& config, const MoeKeys& keys,
                   bool norm_topk_prob, std::optional<int64_t> shared_expert_size) {
  spec.router_aux_loss_coef = read_aux_loss_coef(config);
  const auto dense = config.get<std::vector<int64_t>>("mlp_only_layers", {});
  const LayerPredicate skipped = all_but_every(config.size("decoder_sparse_step", 1));
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    if (skipped(at.index) || std::ranges::count(dense, at.index) > 0) return;
    add_moe(layer, at, config, keys).router.norm_topk_prob = norm_topk_prob;
    if (!shared_expert_size) return;
    layer.mlp = at.mlp("mlp.shared_expert",
                       config.size("shared_expert_intermediate_size", shared_expert_size));
    layer.mlp.shared_expert_gate = at.name("mlp.shared_expert_gate");
  });
}

Family qwen2_moe() {
  return {.model_type = "qwen2_moe",
          .architecture = "Qwen2MoeForCausalLM",
          .summary = "Qwen1.5-MoE, Qwen2-57B-A14B",
          .make_spec = qwen2_moe_spec,
          .lora_targets_experts = true};
}

}  // namespace burnish::models
