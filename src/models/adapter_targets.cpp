#include "burnish/models/adapter_targets.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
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

/// Whether a module or tensor is one with this ending, or is a part of one.
bool lies_in(const std::string& name, const std::string& ending) {
  return ("." + name + ".").find("." + ending + ".") != std::string::npos;
}

/// A name that target_modules spells out whole passes, whatever its layer.
Matcher layer_matcher(const Fields& config) {
  const std::string key = "layers_to_transform";
  std::vector<int64_t> layers;
  if (config.has(key))
    layers = config.json()[key].is_array() ? config.get<std::vector<int64_t>>(key)
                                           : std::vector{config.get<int64_t>(key)};
  const Names stems = config.is_text("layers_pattern")
                          ? Names{config.get<std::string>("layers_pattern")}
                          : config.get<Names>("layers_pattern", {});
  if (layers.empty()) return [](const std::string& /*module*/) { return true; };
  if (config.is_text("target_modules"))
    config.fail(key, "needs a list of names in target_modules, in PEFT too. Give one");
  const std::string stem = stems.empty() ? "[^.]*" : joined(stems, "|");
  return [layers, whole = config.get<Names>("target_modules", {}),
          pattern =
              pattern_in(config, "layers_pattern", R"((?:^|\.)(?:)" + stem + R"()\.(\d{1,9})\.)")](
             const std::string& module) {
    std::smatch found;
    return std::ranges::count(whole, module) > 0 ||
           (std::regex_search(module, found, pattern) &&
            std::ranges::count(layers, std::stoll(found[found.size() - 1])) > 0);
  };
}

class Choice {
 public:
  Choice(const Fields& config, const Family& family, const nn::DecoderSpec& model,
         const std::vector<nn::LoraTarget>& targets, bool is_lora)
      : config_(config),
        all_(config.is_text(kKey) && config.get<std::string>(kKey) == "all-linear"),
        targeted_(matcher(
            config, kKey,
            config.get<Names>("target_parameters", {}).empty() ? family.lora_targets : Names())),
        excluded_(matcher(config, "exclude_modules", {})),
        in_layers_(layer_matcher(config)),
        saved_(config.get<Names>("modules_to_save", {})),
        modules_(model.indexer_modules()) {
    for (const std::string& table : {model.embedding, model.position_embedding, model.head}) {
      if (table.empty() || all_ || !picks(table)) continue;
      if (!is_lora || table == model.position_embedding)
        config.fail(kKey, formatted("takes in {}, which this method cannot adapt. Leave it out, or "
                                    "name it in modules_to_save",
                                    table));
      picked[table] = 1;
    }
    const Matcher named = matcher(config, "target_parameters", {});
    Names parameters;
    for (const nn::LoraTarget& target : targets) {
      if (target.is_parameter) parameters.push_back(target.name);
      if (target.is_parameter ? is_lora && named(target.name) && in_layers_(target.name)
                              : picks(target.name))
        picked[target.name] = 1;
    }
    for (const nn::LayerSpec& layer : model.layers) {
      if (is_lora && layer.experts && family.targets_reach_experts) reach(*layer.experts);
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
    return (all_ || targeted_(module)) && !excluded_(module) && in_layers_(module) &&
           std::ranges::none_of(saved_, std::bind_front(lies_in, module));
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
  Matcher in_layers_;
  Names saved_;
  Names modules_;
};

void plan_biases(LoraPlan& plan, const Fields& config, const AdapterBase& base) {
  const bool is_vera = plan.spec.kind == nn::LoraSpec::kVera;
  const size_t which = config.choice("bias", {"none", "all", is_vera ? "vera_only" : "lora_only"});
  for (const Names& together : base.parameters) {
    for (const std::string& name : together) {
      const std::string module = name.substr(0, name.rfind('.'));
      const bool is_target = plan.specs.contains(module);
      if (name.ends_with("bias") && (which == 1 || (which == 2 && is_target)))
        plan.copies.try_emplace(name,
                                nn::in_adapter(is_target ? module + ".base_layer.bias" : name));
    }
  }
}

}  // namespace

std::map<std::string, int64_t> pick_targets(const Fields& config, const Family& family,
                                            const nn::DecoderSpec& model,
                                            const std::vector<nn::LoraTarget>& targets,
                                            bool is_lora) {
  return Choice(config, family, model, targets, is_lora).picked;
}

TargetPatterns::TargetPatterns(const Fields& config, const std::string& key)
    : values_(config.object(key)) {
  for (const std::string& text : values_.keys())
    patterns_.emplace_back(text, pattern_in(config, key, "(.*\\.)?(" + text + ")"));
}

double TargetPatterns::of(const std::string& target, double usual, bool is_size) const {
  for (const auto& [text, pattern] : patterns_) {
    if (std::regex_match(target, pattern))
      return is_size ? static_cast<double>(values_.size(text)) : values_.positive(text);
  }
  return usual;
}

void plan_copies(LoraPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                 const AdapterBase& base) {
  const std::string key = "modules_to_save";
  const auto endings = config.get<Names>(key, {});
  std::set<std::string> used;
  const auto is_named = [&](const std::string& tensor) {
    bool named = false;
    for (const std::string& ending : endings) {
      if (!lies_in(tensor.substr(0, tensor.rfind('.')), ending)) continue;
      used.insert(ending);
      named = true;
    }
    return named;
  };
  plan.tables.embedding.whole = is_named(model.embedding + ".weight");
  plan.tables.head.whole = is_named(model.head + ".weight");
  for (const std::string& name : base.frozen) {
    if (is_named(name))
      config.fail(
          key, formatted("takes in {}, which is quantised or belongs to experts. Adapt it instead",
                         name));
  }
  for (const Names& together : base.parameters) {
    const auto named = std::ranges::count_if(together, is_named);
    if (named == 0 || together[0] == model.embedding + ".weight" ||
        together[0] == model.head + ".weight")
      continue;
    if (named < std::ssize(together))
      config.fail(key,
                  formatted("takes in only some of {}, which are computed as one. Name them all",
                            joined(together)));
    for (const std::string& name : together) plan.copies[name] = nn::in_adapter(name);
  }
  for (const std::string& ending : endings) {
    if (!used.contains(ending))
      config.fail(
          key, formatted("names {}, which is no module of this model with weights. Check the name",
                         ending));
  }
  plan_biases(plan, config, base);
}

std::array<std::vector<int64_t>, 2> listed_tokens(const Fields& config,
                                                  const nn::DecoderSpec& model) {
  const std::string key = "trainable_token_indices";
  if (!config.has(key) || !config.json()[key].is_object())
    return {config.get<std::vector<int64_t>>(key, {})};
  const Fields by_table = config.object(key);
  std::array<std::vector<int64_t>, 2> both;
  for (const std::string& ending : by_table.keys()) {
    if (!has_ending(model.embedding, ending) && ending != model.head)
      by_table.fail(ending, formatted("is no table of this model. Use {} or {}", model.embedding,
                                      model.head));
    both.at(ending == model.head ? 1 : 0) = by_table.get<std::vector<int64_t>>(ending, {});
  }
  return both;
}

void plan_tokens(LoraPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                 const std::vector<int64_t>& new_tokens, Json& saved) {
  const std::string key = "trainable_token_indices";
  auto& [embedding, head, tied] = plan.tables;
  const auto lists = listed_tokens(config, model);
  embedding.tokens = lists[0];
  head.tokens = lists[1];
  const bool keeps_tie = config.get("ensure_weight_tying", false);
  // In PEFT the rows of a tied embedding's tokens are always the head's too.
  const bool shares_tokens = !head.whole && !head.lora && !embedding.whole && !embedding.lora &&
                             (head.tokens.empty() || head.tokens == embedding.tokens);
  tied = model.tied_head && (keeps_tie || shares_tokens);
  if (tied) {
    if (!head.tokens.empty() && !embedding.tokens.empty() && head.tokens != embedding.tokens)
      config.fail(key, "differs between tables that ensure_weight_tying ties. Give one list");
    embedding = {embedding.whole || head.whole, embedding.lora ? embedding.lora : head.lora,
                 embedding.tokens.empty() ? head.tokens : embedding.tokens};
    head = {};
  }
  for (nn::TableSpec* table : tied ? std::vector{&embedding} : std::vector{&embedding, &head}) {
    const std::string& name = table == &head ? model.head : model.embedding;
    std::set<int64_t> seen;
    for (const int64_t token : table->tokens) {
      if (token < 0 || token >= model.vocab_size || !seen.insert(token).second)
        config.fail(key, formatted("has {}. It must hold different ids from 0 to {}", token,
                                   model.vocab_size - 1));
    }
    if (!table->whole && !new_tokens.empty()) {
      require(!table->lora && saved["peft_type"] == "LORA",
              "{}: the model has new tokens, and this adapter cannot hold their rows of {}. Name "
              "that in modules_to_save.",
              config.place(), name);
      std::ranges::copy_if(new_tokens, std::back_inserter(table->tokens),
                           [&](int64_t token) { return seen.insert(token).second; });
      if (!saved[key].is_object()) saved[key] = Json::object();
      saved[key].erase(name);
      saved[key][name.substr(name.rfind('.') + 1)] = table->tokens;
    }
    require((table->whole ? 1 : 0) + (table->lora ? 1 : 0) + (table->tokens.empty() ? 0 : 1) < 2,
            "{}: {} can be in only one of target_modules, modules_to_save and {}. Keep one.",
            config.place(), name, key);
  }
  if (tied && !new_tokens.empty() && !embedding.whole) saved[key] = embedding.tokens;
}

}  // namespace burnish::models
