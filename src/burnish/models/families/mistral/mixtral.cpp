// Mixtral: Mistral with top-k softmax MoE in every layer.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec mixtral_spec(const Fields& config) { return mixtral_decoder(config); }

}  // namespace

nn::DecoderSpec mixtral_decoder(const Fields& config) {
  nn::DecoderSpec spec = standard_decoder(
      config, {.num_kv_heads = 8,
               .eps = 1e-5,
               .rope = {131072, 1e6},
               .windows = uniform_windows(config, read_sliding_window(config, 0))});
  spec.router_aux_loss_coef = read_aux_loss_coef(config);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    nn::MoeSpec& experts = add_moe(layer, at, config,
                                   {{{"num_local_experts", "num_experts"}, 8},
                                    {{"num_experts_per_tok"}, 2},
                                    {{"intermediate_size"}},
                                    "block_sparse_moe"});
    experts.matrices = {"w1", "w3", "w2"};
    experts.router.norm_topk_prob = true;
  });
  return spec;
}

Family mixtral() {
  return {.model_type = "mixtral",
          .architecture = "MixtralForCausalLM",
          .summary = "Mixtral",
          .make_spec = mixtral_spec,
          .renames = {{".mlp.", ".block_sparse_moe."}},
          .lora_targets_experts = true};
}

}  // namespace burnish::models
