#include "burnish/models/lora_config.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "burnish/core/error.h"
#include "burnish/nn/experts.h"

namespace burnish::models {
namespace {

using Names = std::vector<std::string>;
using Matcher = std::function<bool(const std::string&)>;

bool has_ending(const std::string& module, const std::string& ending) {
  return module == ending || module.ends_with("." + ending);
}

std::regex pattern_in(const Fields& config, const std::string& key, const std::string& text) {
  try {
    return std::regex(text);
  } catch (const std::regex_error&) {
    config.fail(key, "is not a regular expression that Burnish can read. Give names of modules");
  }
}

/// As in PEFT, text is a regular expression for the whole name, and a list holds name endings.
Matcher matcher(const Fields& config, const std::string& key, const Names& fallback) {
  if (!config.is_text(key)) {
    return [endings = config.get<Names>(key, fallback)](const std::string& module) {
      return std::ranges::any_of(endings,
                                 [&](const auto& ending) { return has_ending(module, ending); });
    };
  }
  return [pattern = pattern_in(config, key, config.get<std::string>(key))](
             const std::string& module) { return std::regex_match(module, pattern); };
}

/// Refuses a listed name that none of `known` ends with.
void require_known(const Fields& config, const std::string& key, const Names& known,
                   const char* kind) {
  if (config.is_text(key)) return;
  for (const std::string& ending : config.get<Names>(key, {})) {
    if (std::ranges::any_of(known, [&](const auto& name) { return has_ending(name, ending); }))
      continue;
    std::set<std::string> endings;
    for (const std::string& name : known) {
      const size_t end = name.ends_with(".weight") ? name.rfind('.') : name.size();
      endings.insert(name.substr(name.rfind('.', end - 1) + 1));
    }
    const std::string offer = known.empty()
                                  ? "Leave it out"
                                  : "Choose from: " + joined(Names(endings.begin(), endings.end()));
    config.fail(key, formatted("names {}, which is no {} of this model. {}{}", ending, kind, offer,
                               key == "target_modules" ? ", or all-linear" : ""));
  }
}

/// The targets that a config picks, each with the number of matrices that it was picked as.
class Choice {
 public:
  Choice(const Fields& config, const Family& family, const nn::DecoderSpec& model,
         const std::vector<nn::LoraTarget>& targets)
      : config_(config),
        all_(config.is_text(kKey) && config.get<std::string>(kKey) == "all-linear"),
        targeted_(matcher(
            config, kKey,
            config.get<Names>("target_parameters", {}).empty() ? family.lora_targets : Names())),
        excluded_(matcher(config, "exclude_modules", {})),
        modules_(model.indexer_modules()) {
    for (const std::string& table : {model.embedding, model.position_embedding, model.head}) {
      if (table.empty() || !targeted_(table) || excluded_(table)) continue;
      config.fail(kKey, formatted("takes in {}, but embeddings and the head cannot be adapted. "
                                  "Leave it out, or train in full",
                                  table));
    }
    const Matcher named = matcher(config, "target_parameters", {});
    Names parameters;
    for (const auto& [name, is_parameter] : targets) {
      if (is_parameter) parameters.push_back(name);
      if (is_parameter ? named(name) : picks(name)) picked[name] = 1;
    }
    for (const nn::LayerSpec& layer : model.layers) {
      if (layer.experts && family.targets_reach_experts) reach(*layer.experts);
    }
    require_known(config, kKey, modules_, "linear layer");
    require_known(config, "target_parameters", parameters, "parameter of the experts or routers");
    if (picked.empty()) config.fail(kKey, "leaves no layer to adapt. Name some, or use all-linear");
  }

  std::map<std::string, int64_t> picked;

 private:
  static constexpr const char* kKey = "target_modules";

  bool picks(const std::string& module) {
    modules_.push_back(module);
    return (all_ || targeted_(module)) && !excluded_(module);
  }

  /// As in PEFT, gates and values share one adapter, of twice the rank.
  void reach(const nn::ExpertsSpec& experts) {
    if (picks(experts.router.module)) picked[experts.router.module + ".weight"] = 1;
    const auto has = [&](size_t matrix) {
      return picks(experts.module + "." + experts.matrices.at(matrix));
    };
    const bool gates = has(0);
    if (gates != has(1)) {
      config_.fail(
          kKey,
          formatted(
              "has only one of {} and {}, which experts hold as one matrix. Name both, or neither",
              experts.matrices[0], experts.matrices[1]));
    }
    if (gates) picked[experts.module + nn::kStackNames[0]] = 2;
    if (has(2)) picked[experts.module + nn::kStackNames[1]] = 1;
  }

  const Fields& config_;
  bool all_;
  Matcher targeted_;
  Matcher excluded_;
  Names modules_;
};

/// A setting's value for each target: that of the first pattern which its name ends with, if any.
class Patterns {
 public:
  Patterns(const Fields& config, const std::string& key) : values_(config.object(key)) {
    for (const std::string& text : values_.keys())
      patterns_.emplace_back(text, pattern_in(config, key, "(.*\\.)?(" + text + ")"));
  }

  [[nodiscard]] double of(const std::string& target, double usual, bool is_size) const {
    for (const auto& [text, pattern] : patterns_) {
      if (std::regex_match(target, pattern))
        return is_size ? static_cast<double>(values_.size(text)) : values_.positive(text);
    }
    return usual;
  }

 private:
  Fields values_;
  std::vector<std::pair<std::string, std::regex>> patterns_;
};

/// PEFT widens patterns and short names in its own way where they may reach experts, so each target
/// is spelt out.
void spell_out(Json& saved, const LoraPlan& plan, const std::vector<nn::LoraTarget>& targets,
               bool rank_stabilised) {
  saved["target_modules"] = saved["target_parameters"] = Json::array();
  saved["rank_pattern"] = saved["alpha_pattern"] = Json::object();
  saved.erase("exclude_modules");
  for (const auto& [name, is_parameter] : targets) {
    const auto found = plan.specs.find(name);
    if (found == plan.specs.end()) continue;
    saved[is_parameter ? "target_parameters" : "target_modules"].push_back(name);
    const auto [rank, scale, dropout] = found->second;
    if (rank == plan.spec.rank && scale == plan.spec.scale) continue;
    saved["rank_pattern"][name] = rank;
    saved["alpha_pattern"][name] =
        scale * (rank_stabilised ? std::sqrt(rank) : static_cast<double>(rank));
  }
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
                   const std::vector<nn::LoraTarget>& targets) {
  static_cast<void>(config.choice("peft_type", {"LORA"}));
  static_cast<void>(config.choice("task_type", {"CAUSAL_LM"}));
  static_cast<void>(config.choice("bias", {"none"}));
  const Choice choice(config, family, model, targets);
  const auto rank = static_cast<double>(config.size("r", 8));
  const double alpha = config.positive("lora_alpha", 8);
  const bool rank_stabilised = config.get("use_rslora", false);
  const auto spec_of = [&](double own_rank, double own_alpha) {
    return nn::LoraSpec{std::llround(own_rank),
                        own_alpha / (rank_stabilised ? std::sqrt(own_rank) : own_rank),
                        config.probability("lora_dropout", 0)};
  };
  LoraPlan plan{.spec = spec_of(rank, alpha)};
  const Patterns ranks(config, "rank_pattern");
  const Patterns alphas(config, "alpha_pattern");
  for (const auto& [name, is_parameter] : targets) {
    if (!choice.picked.contains(name)) continue;
    const auto times = static_cast<double>(choice.picked.at(name));
    plan.modules.push_back(name);
    plan.specs[name] =
        spec_of(ranks.of(name, rank * times, true), alphas.of(name, alpha * times, false));
    if (is_parameter && plan.spec.dropout > 0)
      config.fail("lora_dropout",
                  "cannot be used on experts or routers, in PEFT either. Set it to 0, or adapt "
                  "only attention");
  }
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
  if (model.experts() != nullptr) spell_out(saved, plan, targets, rank_stabilised);
  plan.config_text = saved.dump(2) + "\n";
  return plan;
}

}  // namespace burnish::models
