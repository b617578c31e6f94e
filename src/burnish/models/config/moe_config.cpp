#include "burnish/models/config/moe_config.h"

#include <algorithm>

#include "burnish/core/error.h"

namespace burnish::models {
namespace {

const char* key_of(const Fields& config, const MoeKeys::Size& size) {
  const auto given =
      std::ranges::find_if(size.keys, [&](const char* key) { return config.has(key); });
  return given != size.keys.end() ? *given : size.keys.front();
}

int64_t size_of(const Fields& config, const MoeKeys::Size& size) {
  return config.size(key_of(config, size), size.fallback);
}

}  // namespace

nn::MoeSpec& add_moe(nn::LayerSpec& layer, const LayerScope& at, const Fields& config,
                     const MoeKeys& keys) {
  // So that a corrupt config cannot exhaust memory.
  constexpr int64_t kMaxTotalExperts = int64_t{1} << 18;
  const int64_t num_experts = size_of(config, keys.num_experts);
  const int64_t top_k = size_of(config, keys.top_k);
  if (num_experts * read_num_layers(config) > kMaxTotalExperts)
    config.fail(
        key_of(config, keys.num_experts),
        formatted("must give at most {} experts, summed over all layers", kMaxTotalExperts));
  if (top_k > num_experts)
    config.fail(key_of(config, keys.top_k),
                formatted("must not exceed the number of experts, {}", num_experts));
  if (layer.mlp.activation != ops::Activation::kSilu)
    config.fail("hidden_act", "is not supported in experts. Use silu");
  layer.mlp = {};
  layer.experts = {.num_experts = num_experts,
                   .intermediate_size = size_of(config, keys.intermediate_size),
                   .router = nn::RouterSpec{.linear = {{at.name(keys.block + "." + keys.router)}},
                                            .module = at.name(keys.module + "." + keys.router),
                                            .top_k = top_k},
                   .name = at.name(keys.block + ".experts"),
                   .module = at.name(keys.module + ".experts")};
  return *layer.experts;
}

void add_grouped_moe(nn::DecoderSpec& spec, const Fields& config,
                     const GroupedMoeDefaults& defaults) {
  // transformers ignores these fields, but a model's remote code may read them.
  static_cast<void>(config.choice("scoring_func", {"sigmoid"}));
  static_cast<void>(config.choice("topk_method", {"noaux_tc"}));
  if (config.size("moe_layer_freq", 1) != 1)
    config.fail("moe_layer_freq", "is not supported. Use a model in which it is 1");
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    if (defaults.is_dense ? defaults.is_dense(at.index)
                          : at.index < config.get("first_k_dense_replace", defaults.first_k_dense))
      return;
    nn::MoeSpec& experts = add_moe(layer, at, config, defaults.keys);
    nn::RouterSpec& router = experts.router;
    router.scoring_func = nn::RouterSpec::kSigmoid;
    router.norm_topk_prob = config.get("norm_topk_prob", !config.contains("norm_topk_prob"));
    router.routed_scaling_factor = config.positive("routed_scaling_factor", defaults.routed_scale);
    router.n_group = config.size("n_group", defaults.num_groups);
    router.topk_group = config.size("topk_group", defaults.topk_groups);
    router.correction_bias = at.name("mlp.gate.e_score_correction_bias");
    const int64_t group_size = experts.num_experts / router.n_group;
    if (experts.num_experts % router.n_group != 0 || group_size < 2)
      config.fail("n_group", "must divide the experts into groups of two or more");
    if (router.topk_group > router.n_group || router.topk_group * group_size < router.top_k)
      config.fail("topk_group", "must be at most n_group, and cover num_experts_per_tok experts");
    layer.mlp = at.mlp("mlp.shared_experts",
                       experts.intermediate_size * config.size("n_shared_experts", 1));
  });
}

double read_aux_loss_coef(const Fields& config) {
  return config.non_negative("router_aux_loss_coef", 0.001);
}

}  // namespace burnish::models
