#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_mixtral(const Fields& config) { return mixtral_decoder(config); }

}  // namespace

nn::DecoderSpec mixtral_decoder(const Fields& config) {
  nn::DecoderSpec spec =
      standard_decoder(config, {.kv_heads = 8,
                                .eps = 1e-5,
                                .rope = {131072, 1e6},
                                .windows = same_windows(config, read_window(config, 0))});
  spec.balance_weight = read_balance_weight(config);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    nn::ExpertsSpec& experts = give_experts(layer, at, config,
                                            {{{"num_local_experts", "num_experts"}, 8},
                                             {{"num_experts_per_tok"}, 2},
                                             {{"intermediate_size"}},
                                             "block_sparse_moe"});
    experts.matrices = {"w1", "w3", "w2"};
    experts.router.normalises = true;
  });
  return spec;
}

Family mixtral() {
  return {.model_type = "mixtral",
          .architecture = "MixtralForCausalLM",
          .summary = "Mixtral",
          .describe = describe_mixtral,
          .renames = {{".mlp.", ".block_sparse_moe."}},
          .targets_reach_experts = true};
}

}  // namespace burnish::models
