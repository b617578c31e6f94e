#include "burnish/models/mixture.h"

#include <algorithm>

#include "burnish/core/error.h"

namespace burnish::models {
namespace {

const char* key_of(const Fields& config, const Mixture::Size& size) {
  const auto given =
      std::ranges::find_if(size.keys, [&](const char* key) { return config.has(key); });
  return given != size.keys.end() ? *given : size.keys.front();
}

int64_t size_of(const Fields& config, const Mixture::Size& size) {
  return config.size(key_of(config, size), size.fallback);
}

}  // namespace

nn::ExpertsSpec& give_experts(nn::LayerSpec& layer, const Place& at, const Fields& config,
                              const Mixture& keys) {
  // So that a damaged config cannot exhaust memory.
  constexpr int64_t kMostInAll = int64_t{1} << 18;
  const int64_t count = size_of(config, keys.count);
  const int64_t top_k = size_of(config, keys.top_k);
  if (count * read_layer_count(config) > kMostInAll)
    config.fail(key_of(config, keys.count),
                formatted("must leave at most {} experts in all layers", kMostInAll));
  if (top_k > count)
    config.fail(key_of(config, keys.top_k), formatted("must be at most the {} experts", count));
  if (layer.mlp.activation != ops::Activation::kSilu)
    config.fail("hidden_act", "is not supported in experts. Use silu");
  layer.mlp = {};
  layer.experts = {.count = count,
                   .width = size_of(config, keys.width),
                   .router = nn::RouterSpec{.linear = {{at.name(keys.block + "." + keys.router)}},
                                            .module = at.name(keys.module + "." + keys.router),
                                            .top_k = top_k},
                   .name = at.name(keys.block + ".experts"),
                   .module = at.name(keys.module + ".experts")};
  return *layer.experts;
}

void give_grouped_experts(nn::DecoderSpec& spec, const Fields& config, const Grouped& defaults) {
  // A model's own code may read these, though transformers does not.
  static_cast<void>(config.choice("scoring_func", {"sigmoid"}));
  static_cast<void>(config.choice("topk_method", {"noaux_tc"}));
  if (config.size("moe_layer_freq", 1) != 1)
    config.fail("moe_layer_freq", "is not supported. Use a model with 1");
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    if (defaults.is_dense ? defaults.is_dense(at.index)
                          : at.index < config.get("first_k_dense_replace", defaults.dense_layers))
      return;
    nn::ExpertsSpec& experts = give_experts(layer, at, config, defaults.keys);
    nn::RouterSpec& router = experts.router;
    router.score = nn::RouterSpec::kSigmoid;
    router.normalises = config.get("norm_topk_prob", !config.mentions("norm_topk_prob"));
    router.scale = config.positive("routed_scaling_factor", defaults.scale);
    router.groups = config.size("n_group", defaults.groups);
    router.top_groups = config.size("topk_group", defaults.top_groups);
    router.bias = at.name("mlp.gate.e_score_correction_bias");
    const int64_t each = experts.count / router.groups;
    if (experts.count % router.groups != 0 || each < 2)
      config.fail("n_group", "must divide the experts into groups of two or more");
    if (router.top_groups > router.groups || router.top_groups * each < router.top_k)
      config.fail("topk_group", "must be at most n_group, and cover num_experts_per_tok experts");
    layer.mlp = at.mlp("mlp.shared_experts", experts.width * config.size("n_shared_experts", 1));
  });
}

double read_balance_weight(const Fields& config) {
  return config.non_negative("router_aux_loss_coef", 0.001);
}

}  // namespace burnish::models
