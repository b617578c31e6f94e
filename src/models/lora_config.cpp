#include "burnish/models/lora_config.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "burnish/core/error.h"

namespace burnish::models {
namespace {

using Names = std::vector<std::string>;
using Matcher = std::function<bool(const std::string&)>;

bool has_ending(const std::string& module, const std::string& ending) {
  return module == ending || module.ends_with("." + ending);
}

/// As in PEFT, text is a regular expression for the whole name, and a list holds name endings.
Matcher matcher(const Fields& config, const std::string& key, const Names& fallback) {
  if (!config.is_text(key)) {
    return [endings = config.get<Names>(key, fallback)](const std::string& module) {
      return std::ranges::any_of(endings,
                                 [&](const auto& ending) { return has_ending(module, ending); });
    };
  }
  try {
    return [pattern = std::regex(config.get<std::string>(key))](const std::string& module) {
      return std::regex_match(module, pattern);
    };
  } catch (const std::regex_error&) {
    config.fail(key,
                "is not a regular expression that Burnish can read. Give a list of module names");
  }
}

Names choose_modules(const Fields& config, const Family& family, const nn::DecoderSpec& model,
                     const Names& modules) {
  const std::string key = "target_modules";
  const bool all = config.is_text(key) && config.get<std::string>(key) == "all-linear";
  const Matcher targeted = matcher(config, key, family.lora_targets);
  const Matcher excluded = matcher(config, "exclude_modules", {});
  for (const std::string& table : {model.embedding, model.position_embedding, model.head}) {
    if (table.empty() || !targeted(table) || excluded(table)) continue;
    config.fail(key, formatted("takes in {}, but embeddings and the head cannot be adapted. Leave "
                               "it out, or train in full",
                               table));
  }

  Names chosen;
  std::set<std::string> endings;
  for (const std::string& module : modules) {
    endings.insert(module.substr(module.rfind('.') + 1));
    if ((all || targeted(module)) && !excluded(module)) chosen.push_back(module);
  }
  const auto offer =
      formatted("Choose from: {}, or all-linear", joined(Names(endings.begin(), endings.end())));
  if (!config.is_text(key)) {
    for (const std::string& ending : config.get<Names>(key, {})) {
      if (std::ranges::any_of(modules,
                              [&](const auto& module) { return has_ending(module, ending); }))
        continue;
      config.fail(key,
                  formatted("names {}, which is no linear layer of this model. {}", ending, offer));
    }
  }
  if (chosen.empty()) config.fail(key, "leaves no layer to adapt. " + offer);
  return chosen;
}

void refuse_the_rest(const Fields& config) {
  // These record where an adapter came from, or matter only beside a feature that is refused.
  const std::set<std::string> harmless{"base_model_name_or_path",
                                       "revision",
                                       "inference_mode",
                                       "peft_version",
                                       "auto_mapping",
                                       "fan_in_fan_out",
                                       "megatron_core",
                                       "qalora_group_size",
                                       "runtime_config",
                                       "ensure_weight_tying"};
  for (const std::string& key : config.keys()) {
    if (key == "layers_to_transform" && config.has(key)) {
      config.fail(key, "is not supported. Name the layers in target_modules");  // 0 means layer 0
    }
    if (!config.was_read(key) && !harmless.contains(key)) config.refuse_if_set(key);
  }
}

}  // namespace

LoraPlan plan_lora(const Fields& config, const Family& family, const nn::DecoderSpec& model,
                   const Names& modules) {
  static_cast<void>(config.choice("peft_type", {"LORA"}));
  static_cast<void>(config.choice("task_type", {"CAUSAL_LM"}));
  static_cast<void>(config.choice("bias", {"none"}));
  LoraPlan plan{.modules = choose_modules(config, family, model, modules)};
  plan.spec.rank = config.size("r", 8);
  const auto rank = static_cast<double>(plan.spec.rank);
  plan.spec.scale =
      config.positive("lora_alpha", 8) / (config.get("use_rslora", false) ? std::sqrt(rank) : rank);
  plan.spec.dropout = config.probability("lora_dropout", 0);
  if (config.is_text("init_lora_weights")) {
    plan.gaussian = config.choice("init_lora_weights", {"gaussian"}) == 0;
  } else {
    static_cast<void>(config.get("init_lora_weights", true));
  }
  refuse_the_rest(config);

  Json saved = config.json();
  saved["peft_type"] = "LORA";
  saved["task_type"] = "CAUSAL_LM";
  saved["inference_mode"] = true;
  saved["fan_in_fan_out"] = model.layers.front().attention.qkv.transposed;
  saved.erase("runtime_config");
  if (!config.has("target_modules")) saved["target_modules"] = family.lora_targets;
  plan.config_text = saved.dump(2) + "\n";
  return plan;
}

}  // namespace burnish::models
