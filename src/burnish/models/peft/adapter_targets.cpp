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

bool has_ending(const AdapterNames& names, const std::string& module, const std::string& ending) {
  return std::ranges::any_of(names.aliases_of(module),
                             [&](const auto& name) { return has_ending(name, ending); });
}

/// As in PEFT, text is a regular expression for the whole name, and a list holds name endings.
Matcher matcher(const Fields& config, const std::string& key, const Names& fallback,
                const AdapterNames& names) {
  if (!config.is_string(key)) {
    return [endings = config.get<Names>(key, fallback), &names](const std::string& module) {
      return std::ranges::any_of(
          endings, [&](const auto& ending) { return has_ending(names, module, ending); });
    };
  }
  try {
    return [pattern = pattern_in(config, key, config.get<std::string>(key)),
            &names](const std::string& module) {
      return std::ranges::any_of(names.aliases_of(module),
                                 [&](const auto& name) { return std::regex_match(name, pattern); });
    };
  } catch (const InputError&) {
    // Python's expressions have more syntax. A saved adapter's tensors show what they matched.
    if (!names.is_saved()) throw;
    return [&names, excludes = key == "exclude_modules"](const std::string& module) {
      return excludes != names.adapts(module);
    };
  }
}

/// Refuses a listed name that none of `known` ends with, unless PEFT has trained with it already.
void require_known(const Fields& config, const std::string& key, const Names& known,
                   const AdapterNames& names, const char* kind) {
  if (config.is_string(key) || names.is_saved()) return;
  for (const std::string& ending : config.get<Names>(key, {})) {
    if (std::ranges::any_of(known,
                            [&](const auto& name) { return has_ending(names, name, ending); }))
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

/// The module with this ending that `module` is, or is a part of.
std::optional<std::string> enclosing(const AdapterNames& names, const std::string& module,
                                     const std::string& ending) {
  for (const std::string& name : names.aliases_of(module)) {
    const size_t at = ("." + name + ".").find("." + ending + ".");
    if (at == std::string::npos) continue;
    // A module's names differ only in how they begin.
    const size_t rest = name.size() - at - ending.size();
    return module.substr(0, rest < module.size() ? module.size() - rest : module.find('.'));
  }
  return {};
}

/// A name that target_modules spells out whole passes, whatever its layer.
Matcher layer_matcher(const Fields& config, const AdapterNames& names) {
  const std::string key = "layers_to_transform";
  std::vector<int64_t> layers;
  if (config.has(key))
    layers = config.json()[key].is_array() ? config.get<std::vector<int64_t>>(key)
                                           : std::vector{config.get<int64_t>(key)};
  const Names stems = config.is_string("layers_pattern")
                          ? Names{config.get<std::string>("layers_pattern")}
                          : config.get<Names>("layers_pattern", {});
  if (layers.empty()) return [](const std::string& /*module*/) { return true; };
  if (config.is_string("target_modules"))
    config.fail(key, "needs a list of names in target_modules, in PEFT too. Give one");
  const std::string stem = stems.empty() ? "[^.]*" : joined(stems, "|");
  return [layers, &names, whole = config.get<Names>("target_modules", {}),
          pattern =
              pattern_in(config, "layers_pattern", R"((?:^|\.)(?:)" + stem + R"()\.(\d{1,9})\.)")](
             const std::string& module) {
    std::smatch found;
    const Names own = names.aliases_of(module);
    return std::ranges::find_first_of(whole, own) != whole.end() ||
           (std::regex_search(module, found, pattern) &&
            std::ranges::count(layers, std::stoll(found[found.size() - 1])) > 0);
  };
}

class Choice {
 public:
  Choice(const Fields& config, const Family& family, const nn::DecoderSpec& model,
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
        saved_(config.get<Names>("modules_to_save", {})),
        modules_(model.indexer_modules()) {
    for (const std::string& table : {model.embedding, model.position_embedding, model.head}) {
      if (table.empty() || all_ || !picks(table)) continue;
      if (!is_lora || table == model.position_embedding)
        config.fail(kKey, formatted("takes in {}, which this method cannot adapt. Leave it out, or "
                                    "name it in modules_to_save",
                                    table));
      picked[table] = {};
    }
    const Matcher named = matcher(config, "target_parameters", {}, names);
    Names parameters;
    for (const nn::LoraTarget& target : targets) {
      if (target.is_parameter) parameters.push_back(target.name);
      if (target.is_parameter ? is_lora && named(target.name) && in_layers_(target.name)
                              : picks(target.name))
        picked[target.name] = {};
      else if (names.is_saved() && !target.is_parameter && names.adapts(target.name) &&
               named(target.name + ".weight"))
        picked[target.name] = {.as_parameter = true};
    }
    for (const nn::LayerSpec& layer : model.layers) {
      if (is_lora && layer.experts && family.lora_targets_experts) reach(*layer.experts);
    }
    require_known(config, kKey, modules_, names, "linear layer");
    require_known(config, "target_parameters", parameters, names,
                  "parameter of the experts or routers");
    if (picked.empty() && names.preserved().empty())
      config.fail(kKey, "leaves no layer to adapt. Name some, or use all-linear");
  }

  std::map<std::string, MatchedTarget> picked;

 private:
  static constexpr const char* kKey = "target_modules";

  bool picks(const std::string& module) {
    modules_.push_back(module);
    return (all_ || targeted_(module)) && !excluded_(module) && in_layers_(module) &&
           std::ranges::none_of(saved_, [&](const auto& ending) {
             return enclosing(names_, module, ending).has_value();
           });
  }

  /// As in PEFT, gates and values share one adapter, of twice the rank.
  void reach(const nn::MoeSpec& experts) {
    if (picks(experts.router.module)) picked[experts.router.module + ".weight"] = {};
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
    if (gates) picked[experts.module + nn::kStackNames[0]] = {.matrices = 2};
    if (has(2)) picked[experts.module + nn::kStackNames[1]] = {};
  }

  const Fields& config_;
  const AdapterNames& names_;
  bool all_;
  Matcher targeted_;
  Matcher excluded_;
  Matcher in_layers_;
  Names saved_;
  Names modules_;
};

void plan_biases(AdapterPlan& plan, const Fields& config, const AdapterBase& base) {
  const bool is_vera = plan.spec.kind == nn::LoraSpec::kVera;
  const size_t which = config.choice("bias", {"none", "all", is_vera ? "vera_only" : "lora_only"});
  for (const Names& together : base.parameters) {
    for (const std::string& name : together) {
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
  return Choice(config, family, model, targets, names, is_lora).picked;
}

TargetPatterns::TargetPatterns(const Fields& config, const std::string& key)
    : values_(config.object(key)) {
  for (const std::string& text : values_.keys())
    patterns_.emplace_back(text, pattern_in(config, key, "(.*\\.)?(" + text + ")"));
}

double TargetPatterns::value_for(const Names& names, double usual, bool is_size) const {
  for (const auto& [text, pattern] : patterns_) {
    if (std::ranges::any_of(
            names, [&own = pattern](const auto& name) { return std::regex_match(name, own); }))
      return is_size ? static_cast<double>(values_.size(text)) : values_.positive(text);
  }
  return usual;
}

void plan_modules_to_save(AdapterPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                          const AdapterBase& base) {
  const std::string key = "modules_to_save";
  const auto endings = config.get<Names>(key, {});
  std::set<std::string> used;
  const auto is_named = [&](const std::string& tensor) {
    bool named = false;
    for (const std::string& ending : endings) {
      const auto module = enclosing(base.names, tensor.substr(0, tensor.rfind('.')), ending);
      if (!module) continue;
      plan.modules_to_save.insert(*module);
      used.insert(ending);
      named = true;
    }
    return named;
  };
  plan.embeddings.embedding.train_full = is_named(model.embedding + ".weight");
  plan.embeddings.head.train_full = is_named(model.head + ".weight");
  for (const std::string& name : base.frozen) {
    if (is_named(name))
      config.fail(
          key, formatted("takes in {}, which is quantised or belongs to experts. Adapt it instead",
                         name));
  }
  for (const Names& together : base.parameters) {
    for (const std::string& name : together) {
      if (name != model.embedding + ".weight" && name != model.head + ".weight" && is_named(name))
        plan.trainable_copies[name] = nn::peft_name(name);
    }
  }
  for (const std::string& ending : endings) {
    if (!used.contains(ending) && !base.names.is_saved())
      config.fail(
          key, formatted("names {}, which is no module of this model with weights. Check the name",
                         ending));
  }
  plan_biases(plan, config, base);
}

std::array<std::vector<int64_t>, 2> trainable_token_indices(const Fields& config,
                                                            const nn::DecoderSpec& model) {
  const std::string key = "trainable_token_indices";
  if (!config.has(key) || !config.json()[key].is_object())
    return {config.get<std::vector<int64_t>>(key, {})};
  const Fields by_table = config.object(key);
  std::array<std::vector<int64_t>, 2> both;
  for (const std::string& ending : by_table.keys()) {
    const std::string last = ending.substr(ending.rfind('.') + 1);
    if (!has_ending(model.embedding, last) && last != model.head)
      by_table.fail(ending, formatted("is no table of this model. Use {} or {}", model.embedding,
                                      model.head));
    both.at(last == model.head ? 1 : 0) = by_table.get<std::vector<int64_t>>(ending, {});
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
  const bool keeps_tie = config.get("ensure_weight_tying", false);
  // In PEFT the rows of a tied embedding's tokens are always the head's too.
  const bool shares_tokens =
      !head.train_full && !head.lora && !embedding.train_full && !embedding.lora &&
      (head.trainable_tokens.empty() || head.trainable_tokens == embedding.trainable_tokens);
  tied = model.tie_word_embeddings && (keeps_tie || shares_tokens);
  if (tied) {
    if (!head.trainable_tokens.empty() && !embedding.trainable_tokens.empty() &&
        head.trainable_tokens != embedding.trainable_tokens)
      config.fail(key, "differs between tables that ensure_weight_tying ties. Give one list");
    embedding = {
        embedding.train_full || head.train_full, embedding.lora ? embedding.lora : head.lora,
        embedding.trainable_tokens.empty() ? head.trainable_tokens : embedding.trainable_tokens};
    head = {};
  }
  for (nn::EmbeddingAdapterSpec* table :
       tied ? std::vector{&embedding} : std::vector{&embedding, &head}) {
    const std::string& name = table == &head ? model.head : model.embedding;
    std::set<int64_t> seen;
    for (const int64_t token : table->trainable_tokens) {
      if (token < 0 || token >= model.vocab_size || !seen.insert(token).second)
        config.fail(key, formatted("has {}. It must hold different ids from 0 to {}", token,
                                   model.vocab_size - 1));
    }
    if (!table->train_full && !new_tokens.empty()) {
      require(!table->lora && saved["peft_type"] == "LORA",
              "{}: the model has new tokens, and this adapter cannot hold their rows of {}. Name "
              "that in modules_to_save.",
              config.source(), name);
      std::ranges::copy_if(new_tokens, std::back_inserter(table->trainable_tokens),
                           [&](int64_t token) { return seen.insert(token).second; });
      if (!saved[key].is_object()) saved[key] = Json::object();
      saved[key].erase(name);
      saved[key][name.substr(name.rfind('.') + 1)] = table->trainable_tokens;
    }
    require((table->train_full ? 1 : 0) + (table->lora ? 1 : 0) +
                    (table->trainable_tokens.empty() ? 0 : 1) <
                2,
            "{}: {} can be in only one of target_modules, modules_to_save and {}. Keep one.",
            config.source(), name, key);
  }
  if (tied && !new_tokens.empty() && !embedding.train_full) saved[key] = embedding.trainable_tokens;
}

}  // namespace burnish::models
