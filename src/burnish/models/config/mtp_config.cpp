#include "burnish/models/config/mtp_config.h"

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/config/decoder_config.h"

namespace burnish::models {

int64_t read_num_mtp_layers(const Family& family, const Fields& config) {
  constexpr int64_t kMaxLayers = 64;
  if (!family.has_mtp_layers) return 0;
  const char* key = config.has("num_mtp_layers") && !config.has("num_nextn_predict_layers")
                        ? "num_mtp_layers"
                        : "num_nextn_predict_layers";
  const auto count = config.get<int64_t>(key, 1);
  if (count < 0 || count > kMaxLayers)
    config.fail(key, formatted("must be from 0 to {}", kMaxLayers));
  return count;
}

nn::DecoderSpec spec_with_mtp(const Family& family, const Fields& config) {
  constexpr std::string_view kFix =
      "Leave out mtp_loss_scaling_factor, mtp, or a recipe's num_nextn_predict_layers.";
  require(family.has_mtp_layers, "Multi-token prediction (MTP) is not supported for {}. {}",
          family.model_type, kFix);
  const int64_t count = read_num_mtp_layers(family, config);
  require(count > 0, "{}: num_nextn_predict_layers is 0, so the model has no MTP layer. {}",
          config.source(), kFix);
  nn::DecoderSpec spec = family.make_spec(config);
  if (family.make_mtp_layer != nullptr) {
    for (int64_t index = 0; index < count; ++index)
      spec.layers.push_back(family.make_mtp_layer(config, spec, index));
    return spec;
  }
  const int64_t num_layers = std::ssize(spec.layers);
  Json extended = config.json();
  extended["num_hidden_layers"] = num_layers + count;
  for (const char* key : {"layer_types", "mlp_layer_types"}) {
    if (!config.has(key)) continue;
    auto types = config.get<std::vector<std::string>>(key);
    if (!types.empty()) types.resize(num_layers + count, std::string(types.back()));
    extended[key] = types;
  }
  spec = family.make_spec({std::move(extended), config.source()});
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    if (at.index < num_layers) return;
    layer.mtp = {
        at.norm("enorm"), at.norm("hnorm"), {{at.name("eh_proj")}}, at.norm("shared_head.norm")};
  });
  return spec;
}

}  // namespace burnish::models
