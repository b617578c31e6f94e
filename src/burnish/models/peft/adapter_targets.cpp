#include "burnish/models/peft/adapter_targets.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "burnish/core/error.h"
#include "burnish/nn/moe/experts.h"

namespace burnish::models {
namespace {

using Names = std::vector<std::string>;
using Matcher = std::function<bool(const std::string&)>;

bool has_suffix(const std::string& module, const std::string& suffix) {
  return module == suffix || module.ends_with("." + suffix);
}

std::regex pattern_in(const Fields& config, const std::string& key, const std::string& text) {
  try {
    return std::regex(text);
  } catch (const std::regex_error&) {
    config.fail(key,
                "is not a regular expression that Burnish can read. List module names instead");
  }
}

bool has_suffix(const AdapterNames& names, const std::string& module, const std::string& suffix) {
  return std::ranges::any_of(names.aliases_of(module),
                             [&](const auto& name) { return has_suffix(name, suffix); });
}

/// As in PEFT, a string is a regex for the full name, and a list holds name suffixes.
Matcher matcher(const Fields& config, const std::string& key, const Names& fallback,
                const AdapterNames& names) {
  if (!config.is_string(key)) {
    return [suffixes = config.get<Names>(key, fallback), &names](const std::string& module) {
      return std::ranges::any_of(
          suffixes, [&](const auto& suffix) { return has_suffix(names, module, suffix); });
    };
  }
  try {
    return [pattern = pattern_in(config, key, config.get<std::string>(key)),
            &names](const std::string& module) {
      return std::ranges::any_of(names.aliases_of(module),
                                 [&](const auto& name) { return std::regex_match(name, pattern); });
    };
  } catch (const InputError&) {
    // Python's regexes have more syntax than std::regex. A saved adapter's tensors show what
    // matched.
    if (!names.is_saved()) throw;
    return [&names, excludes = key == "exclude_modules"](const std::string& module) {
      return excludes != names.adapts(module);
    };
  }
}

/// Rejects a listed name that matches none of `known`, except in a saved adapter.
void check_names_match(const Fields& config, const std::string& key, const Names& known,
                       const AdapterNames& names, const char* kind) {
  if (config.is_string(key) || names.is_saved()) return;
  for (const std::string& suffix : config.get<Names>(key, {})) {
    if (std::ranges::any_of(known,
                            [&](const auto& name) { return has_suffix(names, name, suffix); }))
      continue;
    std::set<std::string> suffixes;
    for (const std::string& name : known) {
      const size_t end = name.ends_with(".weight") ? name.rfind('.') : name.size();
      suffixes.insert(name.substr(name.rfind('.', end - 1) + 1));
    }
    const std::string hint =
        known.empty() ? "Leave it out"
                      : "Choose from: " + joined(Names(suffixes.begin(), suffixes.end()));
    config.fail(key, formatted("names {}, which is not a {} of this model. {}{}", suffix, kind,
                               hint, key == "target_modules" ? ", or all-linear" : ""));
  }
}

/// The module with this suffix that is `module` or one of its ancestors.
std::optional<std::string> enclosing(const AdapterNames& names, const std::string& module,
                                     const std::string& suffix) {
  for (const std::string& name : names.aliases_of(module)) {
    const size_t at = ("." + name + ".").find("." + suffix + ".");
    if (at == std::string::npos) continue;
    // A module's aliases differ only in their prefix.
    const size_t rest = name.size() - at - suffix.size();
    return module.substr(0, rest < module.size() ? module.size() - rest : module.find('.'));
  }
  return {};
}

/// Applies layers_to_transform. A full name in target_modules matches in any layer.
Matcher layer_matcher(const Fields& config, const AdapterNames& names) {
  const std::string key = "layers_to_transform";
  std::vector<int64_t> layers;
  if (config.has(key))
    layers = config.json()[key].is_array() ? config.get<std::vector<int64_t>>(key)
                                           : std::vector{config.get<int64_t>(key)};
  const Names list_names = config.is_string("layers_pattern")
                               ? Names{config.get<std::string>("layers_pattern")}
                               : config.get<Names>("layers_pattern", {});
  if (layers.empty()) return [](const std::string& /*module*/) { return true; };
  if (config.is_string("target_modules"))
    config.fail(key, "needs target_modules to be a list, as in PEFT. List the module names there");
  const std::string list_name = list_names.empty() ? "[^.]*" : joined(list_names, "|");
  return [layers, &names, full_names = config.get<Names>("target_modules", {}),
          pattern = pattern_in(config, "layers_pattern",
                               R"((?:^|\.)(?:)" + list_name + R"()\.(\d{1,9})\.)")](
             const std::string& module) {
    std::smatch found;
    const Names entry = names.aliases_of(module);
    return std::ranges::find_first_of(full_names, entry) != full_names.end() ||
           (std::regex_search(module, found, pattern) &&
            std::ranges::count(layers, std::stoll(found[found.size() - 1])) > 0);
  };
}

class TargetMatcher {
 public:
  TargetMatcher(const Fields& config, const Family& family, const nn::DecoderSpec& model,
                const std::vector<nn::LoraTarget>& targets, const AdapterNames& names, bool is_lora)
      : config_(config),
        names_(names),
        all_(config.is_string(kKey) && config.get<std::string>(kKey) == "all-linear"),
        targeted_(matcher(
            config, kKey,
            config.get<Names>("target_parameters", {}).empty() ? family.lora_targets : Names(),
            names)),
        excluded_(matcher(config, "exclude_modules", {}, names)),
        in_layers_(layer_matcher(config, names)),
        modules_to_save_(config.get<Names>("modules_to_save", {})),
        modules_(model.untrained_modules()) {
    for (const std::string& embedding_module :
         {model.embedding, model.position_embedding, model.head}) {
      if (embedding_module.empty() || all_ || !matches(embedding_module)) continue;
      if (!is_lora || embedding_module == model.position_embedding)
        config.fail(kKey, formatted("includes {}, which this method cannot adapt. Leave it out, or "
                                    "name it in modules_to_save",
                                    embedding_module));
      matched[embedding_module] = {};
    }
    const Matcher named = matcher(config, "target_parameters", {}, names);
    Names parameters;
    for (const nn::LoraTarget& target : targets) {
      if (target.is_parameter) parameters.push_back(target.name);
      if (target.is_parameter ? is_lora && named(target.name) && in_layers_(target.name)
                              : matches(target.name))
        matched[target.name] = {};
      else if (names.is_saved() && !target.is_parameter && names.adapts(target.name) &&
               named(target.name + ".weight"))
        matched[target.name] = {.as_parameter = true};
    }
    for (const nn::LayerSpec& layer : model.layers) {
      if (is_lora && layer.experts && family.lora_targets_experts) match_experts(*layer.experts);
    }
    check_names_match(config, kKey, modules_, names, "linear layer");
    check_names_match(config, "target_parameters", parameters, names,
                      "parameter of the experts or routers");
    if (matched.empty() && names.preserved().empty())
      config.fail(kKey, "selects no layer. List module names, or use all-linear");
  }

  std::map<std::string, MatchedTarget> matched;

 private:
  static constexpr const char* kKey = "target_modules";

  bool matches(const std::string& module) {
    modules_.push_back(module);
    return (all_ || targeted_(module)) && !excluded_(module) && in_layers_(module) &&
           std::ranges::none_of(modules_to_save_, [&](const auto& suffix) {
             return enclosing(names_, module, suffix).has_value();
           });
  }

  /// As in PEFT, the fused gate and up projections share one adapter of twice the rank.
  void match_experts(const nn::MoeSpec& experts) {
    if (matches(experts.router.module)) matched[experts.router.module + ".weight"] = {};
    const auto has = [&](size_t matrix) {
      return matches(experts.module + "." + experts.matrices.at(matrix));
    };
    const bool gates = has(0);
    if (gates != has(1)) {
      config_.fail(
          kKey,
          formatted(
              "has only one of {} and {}, which experts hold as one matrix. Name both, or neither",
              experts.matrices[0], experts.matrices[1]));
    }
    if (gates) matched[experts.module + nn::kStackNames[0]] = {.matrices = 2};
    if (has(2)) matched[experts.module + nn::kStackNames[1]] = {};
  }

  const Fields& config_;
  const AdapterNames& names_;
  bool all_;
  Matcher targeted_;
  Matcher excluded_;
  Matcher in_layers_;
  Names modules_to_save_;
  Names modules_;
};

void plan_biases(AdapterPlan& plan, const Fields& config, const AdapterBase& base) {
  const bool is_vera = plan.spec.kind == nn::LoraSpec::kVera;
  const size_t which = config.choice("bias", {"none", "all", is_vera ? "vera_only" : "lora_only"});
  for (const Names& fused : base.parameters) {
    for (const std::string& name : fused) {
      const std::string module = name.substr(0, name.rfind('.'));
      const bool is_target = plan.specs.contains(module);
      // PEFT does not train a parameter such as dt_bias, but loads one that was saved.
      const bool is_bias =
          name.ends_with(".bias") ||
          (name.ends_with("bias") && (!base.names.is_saved() || base.names.has(name)));
      if (is_bias && (which == 1 || (which == 2 && is_target)))
        plan.trainable_copies.try_emplace(
            name, nn::peft_name(is_target ? module + ".base_layer.bias" : name));
    }
  }
}

}  // namespace

std::map<std::string, MatchedTarget> match_targets(const Fields& config, const Family& family,
                                                   const nn::DecoderSpec& model,
                                                   const std::vector<nn::LoraTarget>& targets,
                                                   const AdapterNames& names, bool is_lora) {
  return TargetMatcher(config, family, model, targets, names, is_lora).matched;
}

TargetPatterns::TargetPatterns(const Fields& config, const std::string& key)
    : values_(config.object(key)) {
  for (const std::string& text : values_.keys())
    patterns_.emplace_back(text, pattern_in(config, key, "(.*\\.)?(" + text + ")"));
}

double TargetPatterns::value_for(const Names& names, double fallback, bool is_size) const {
  for (const auto& [text, pattern] : patterns_) {
    if (std::ranges::any_of(
            names, [&entry = pattern](const auto& name) { return std::regex_match(name, entry); }))
      return is_size ? static_cast<double>(values_.size(text)) : values_.positive(text);
  }
  return fallback;
}

void plan_modules_to_save(AdapterPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                          const AdapterBase& base) {
  const std::string key = "modules_to_save";
  const auto suffixes = config.get<Names>(key, {});
  std::set<std::string> used;
  const auto is_named = [&](const std::string& tensor) {
    bool named = false;
    for (const std::string& suffix : suffixes) {
      const auto module = enclosing(base.names, tensor.substr(0, tensor.rfind('.')), suffix);
      if (!module) continue;
      plan.modules_to_save.insert(*module);
      used.insert(suffix);
      named = true;
    }
    return named;
  };
  plan.embeddings.embedding.train_full = is_named(model.embedding + ".weight");
  plan.embeddings.head.train_full = is_named(model.head + ".weight");
  for (const std::string& name : base.frozen) {
    if (is_named(name))
      config.fail(
          key,
          formatted(
              "includes {}, which is quantized or belongs to experts. Target it with LoRA instead",
              name));
  }
  for (const Names& fused : base.parameters) {
    for (const std::string& name : fused) {
      if (name != model.embedding + ".weight" && name != model.head + ".weight" && is_named(name))
        plan.trainable_copies[name] = nn::peft_name(name);
    }
  }
  for (const std::string& suffix : suffixes) {
    if (!used.contains(suffix) && !base.names.is_saved())
      config.fail(
          key, formatted("names {}, which matches no module with weights. Check the name", suffix));
  }
  plan_biases(plan, config, base);
}

std::array<std::vector<int64_t>, 2> trainable_token_indices(const Fields& config,
                                                            const nn::DecoderSpec& model) {
  const std::string key = "trainable_token_indices";
  if (!config.has(key) || !config.json()[key].is_object())
    return {config.get<std::vector<int64_t>>(key, {})};
  const Fields by_module = config.object(key);
  std::array<std::vector<int64_t>, 2> both;
  for (const std::string& suffix : by_module.keys()) {
    const std::string last = suffix.substr(suffix.rfind('.') + 1);
    if (!has_suffix(model.embedding, last) && last != model.head)
      by_module.fail(suffix, formatted("is neither the embedding nor the LM head. Use {} or {}",
                                       model.embedding, model.head));
    both.at(last == model.head ? 1 : 0) = by_module.get<std::vector<int64_t>>(suffix, {});
  }
  return both;
}

void plan_trainable_tokens(AdapterPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                           const std::vector<int64_t>& new_tokens, Json& saved) {
  const std::string key = "trainable_token_indices";
  auto& [embedding, head, tied] = plan.embeddings;
  const auto lists = trainable_token_indices(config, model);
  embedding.trainable_tokens = lists[0];
  head.trainable_tokens = lists[1];
  const bool ensure_tying = config.get("ensure_weight_tying", false);
  // In PEFT, a tied embedding's trainable tokens always apply to the LM head too.
  const bool shares_tokens =
      !head.train_full && !head.lora && !embedding.train_full && !embedding.lora &&
      (head.trainable_tokens.empty() || head.trainable_tokens == embedding.trainable_tokens);
  tied = model.tie_word_embeddings && (ensure_tying || shares_tokens);
  if (tied) {
    if (!head.trainable_tokens.empty() && !embedding.trainable_tokens.empty() &&
        head.trainable_tokens != embedding.trainable_tokens)
      config.fail(key,
                  "differs between the embedding and the LM head, which ensure_weight_tying ties. "
                  "Give one list");
    embedding = {
        embedding.train_full || head.train_full, embedding.lora ? embedding.lora : head.lora,
        embedding.trainable_tokens.empty() ? head.trainable_tokens : embedding.trainable_tokens};
    head = {};
  }
  for (nn::EmbeddingAdapterSpec* embedding_module :
       tied ? std::vector{&embedding} : std::vector{&embedding, &head}) {
    const std::string& name = embedding_module == &head ? model.head : model.embedding;
    std::set<int64_t> seen;
    for (const int64_t token : embedding_module->trainable_tokens) {
      if (token < 0 || token >= model.vocab_size || !seen.insert(token).second)
        config.fail(key, formatted("has {}. It must hold distinct ids from 0 to {}", token,
                                   model.vocab_size - 1));
    }
    if (!embedding_module->train_full && !new_tokens.empty()) {
      require(!embedding_module->lora && saved["peft_type"] == "LORA",
              "{}: the model has new tokens, and this adapter cannot train their rows of {}. Name "
              "that in modules_to_save.",
              config.source(), name);
      std::ranges::copy_if(new_tokens, std::back_inserter(embedding_module->trainable_tokens),
                           [&](int64_t token) { return seen.insert(token).second; });
      if (!saved[key].is_object()) saved[key] = Json::object();
      saved[key].erase(name);
      saved[key][name.substr(name.rfind('.') + 1)] = embedding_module->trainable_tokens;
    }
    require((embedding_module->train_full ? 1 : 0) + (embedding_module->lora ? 1 : 0) +
                    (embedding_module->trainable_tokens.empty() ? 0 : 1) <
                2,
            "{}: {} can be in only one of target_modules, modules_to_save and {}. Keep one.",
            config.source(), name, key);
  }
  if (tied && !new_tokens.empty() && !embedding.train_full) saved[key] = embedding.trainable_tokens;
}

}  // namespace burnish::models
