#include "burnish/models/peft/adapter_config.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "burnish/core/error.h"
#include "burnish/models/peft/adapter_targets.h"
#include "burnish/models/peft/expert_adapters.h"

namespace burnish::models {
namespace {

using nn::LoraSpec;

/// Provenance, and settings that matter only with a feature that is rejected.
constexpr std::array kIgnoredFields{"base_model_name_or_path",
                                    "revision",
                                    "inference_mode",
                                    "peft_version",
                                    "auto_mapping",
                                    "fan_in_fan_out",
                                    "megatron_core",
                                    "qalora_group_size",
                                    "runtime_config",
                                    "rank_dropout_scale",
                                    "use_effective_conv2d",
                                    "encoder_hidden_size"};
/// These affect only a saved adapter's initialization or training, or layers that transformers
/// lacks.
constexpr std::array kTrainingOnlyFields{"eva_config",        "corda_config",    "astra_config",
                                         "lora_ga_config",    "loftq_config",    "velora_config",
                                         "monteclora_config", "megatron_config", "use_qalora",
                                         "merge_weights",     "rank_dropout",    "module_dropout"};

bool is_among(const std::string& key, std::span<const char* const> keys) {
  return std::ranges::any_of(keys, [&](const char* item) { return key == item; });
}

class AdapterPlanner {
 public:
  AdapterPlanner(const Fields& config, const Family& family, const nn::DecoderSpec& model,
                 const std::vector<nn::LoraTarget>& targets, const AdapterBase& base)
      : config_(config),
        family_(family),
        model_(model),
        targets_(targets),
        base_(base),
        saved_(config.json()) {}

  AdapterPlan plan() {
    constexpr std::array kReaders{&AdapterPlanner::read_lora, &AdapterPlanner::read_lokr,
                                  &AdapterPlanner::read_vera, &AdapterPlanner::read_prefix};
    saved_["peft_type"] = config_.get<std::string>("peft_type", "LORA");
    static_cast<void>(config_.choice("task_type", {"CAUSAL_LM"}));
    (this->*kReaders.at(config_.choice("peft_type", {"LORA", "LOKR", "VERA", "PREFIX_TUNING"})))();
    check_other_fields();
    saved_["task_type"] = "CAUSAL_LM";
    saved_["inference_mode"] = true;
    saved_.erase("runtime_config");
    plan_.config_json = saved_.dump(2) + "\n";
    return plan_;
  }

 private:
  /// PEFT enables a variant with true, a list or an object, so those are rejected. A number or a
  /// string is a setting of such a variant, or another tool's metadata.
  void check_other_fields() {
    const bool is_saved = base_.names.is_saved();
    for (const std::string& key : config_.keys()) {
      if (config_.was_accessed(key) || is_among(key, kIgnoredFields)) continue;
      if (is_saved && is_among(key, kTrainingOnlyFields)) {
        saved_.erase(key);
      } else if (is_saved && (config_.json()[key].is_number() || config_.is_string(key))) {
        plan_.unknown_fields.push_back(key);
      } else {
        config_.reject_if_set(key);
      }
    }
  }

  void read_lora() {
    LoraSpec& spec = plan_.spec;
    spec.dropout = config_.probability("lora_dropout", 0);
    spec.kind = config_.get("use_dora", false) ? LoraSpec::kDora : LoraSpec::kLora;
    spec.lora_bias = config_.get("lora_bias", false);
    use_rslora_ = config_.get("use_rslora", false);
    read_init();
    if (spec.kind == LoraSpec::kDora && (spec.lora_bias || spec.subtracts_init))
      config_.fail("use_dora",
                   "cannot be used with lora_bias, PiSSA or OLoRA. Leave out one of them");
    read_targets(config_.size("r", 8), config_.positive("lora_alpha", 8));
    saved_["fan_in_fan_out"] = model_.layers.front().attention.qkv_proj.transposed;
    if (spec.subtracts_init && !base_.names.preserved().empty())
      config_.fail("init_lora_weights",
                   formatted("has modified the base weights of {}, which Burnish does not load",
                             *base_.names.preserved().begin()));
    if (spec.subtracts_init) double_ranks();
  }

  void read_init() {
    const std::string key = "init_lora_weights";
    if (!config_.is_string(key)) {
      plan_.nonidentity_init = !config_.get(key, true);
      return;
    }
    constexpr std::string_view kFastSvd = "pissa_niter_";
    auto text = config_.get<std::string>(key);
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
    if (base_.names.is_saved()) {
      if (is_among(text, std::array{"eva", "orthogonal", "nora", "mica"})) {
        saved_[key] = true;  // These leave the base weights unchanged.
        return;
      }
      if (text.starts_with(kFastSvd) ||
          is_among(text, std::array{"lora_ga", "corda", "astra", "loftq"}))
        config_.fail(key,
                     "modified the base weights in a way that cannot be reproduced. Have PEFT save "
                     "the adapter with path_initial_model_for_weight_conversion, or set this to "
                     "true if base_model_name_or_path names the modified base");
    }
    if (!text.starts_with(kFastSvd)) {
      plan_.gaussian = text == "gaussian";
      plan_.qr_init = text == "olora";
      if (!plan_.gaussian && !plan_.qr_init)
        static_cast<void>(config_.choice(key, {"gaussian", "olora", "pissa", "pissa_niter_N"}));
    } else if (const char* end = text.data() + text.size();
               std::from_chars(text.data() + kFastSvd.size(), end, plan_.svd_iterations).ptr !=
                   end ||
               plan_.svd_iterations < 0 || plan_.svd_iterations > 1000) {
      config_.fail(key, "must end in a number of iterations up to 1000, as pissa_niter_4 does");
    }
    plan_.spec.subtracts_init = !plan_.gaussian;
  }

  void read_lokr() {
    LoraSpec& spec = plan_.spec;
    spec.kind = LoraSpec::kLoKr;
    spec.decompose_both = config_.get("decompose_both", false);
    spec.decompose_factor =
        config_.get<int64_t>("decompose_factor", -1) == -1 ? -1 : config_.size("decompose_factor");
    if (config_.is_string("init_weights")) {
      plan_.alternate_init = config_.choice("init_weights", {"lycoris"}) == 0;
    } else {
      plan_.nonidentity_init = !config_.get("init_weights", true);
    }
    if (model_.layers.front().attention.qkv_proj.transposed)
      config_.fail("peft_type",
                   "cannot be LOKR for this family, because PEFT's LoKr does not support Conv1D "
                   "layers. Use LORA");
    read_targets(config_.size("r", 8), config_.positive("alpha", 8));
  }

  void read_vera() {
    plan_.spec.kind = LoraSpec::kVera;
    plan_.spec.dropout = config_.probability("vera_dropout", 0);
    plan_.nonidentity_init = !config_.get("init_weights", true);
    plan_.vera = {config_.get<int64_t>("projection_prng_key", 0), config_.get("d_initial", 0.1),
                  config_.get("save_projection", true)};
    for (const char* key : {"rank_pattern", "alpha_pattern"}) config_.reject_if_set(key);
    const int64_t rank = config_.size("r", 256);
    read_targets(rank, static_cast<double>(rank));
    saved_["fan_in_fan_out"] = model_.layers.front().attention.qkv_proj.transposed;
  }

  void read_prefix() {
    if (model_.vision)
      config_.fail("peft_type", "cannot be PREFIX_TUNING for a vision-language model. Use LORA");
    const nn::AttentionSpec& first = model_.layers[0].attention;
    for (const nn::LayerSpec& layer : model_.layers) {
      if (!layer.attention.supports_prefix_tuning() || layer.mtp)
        config_.fail("peft_type",
                     "cannot be PREFIX_TUNING, which needs standard softmax attention in every "
                     "layer. Use LORA");
    }
    plan_.num_virtual_tokens = config_.size("num_virtual_tokens");
    if (plan_.num_virtual_tokens >= model_.learned_positions.value_or(int64_t{1} << 16))
      config_.fail("num_virtual_tokens", "leaves no room for text. Use fewer");
    const std::map<std::string, int64_t> sizes{{"num_layers", model_.num_hidden_layers()},
                                               {"num_attention_heads", first.num_kv_heads},
                                               {"token_dim", first.num_kv_heads * first.head_dim},
                                               {"num_transformer_submodules", 1}};
    for (const auto& [key, size] : sizes) {
      if (config_.get(key, size) != size)
        config_.fail(key, formatted("must be {} for this model. Leave it out", size));
      saved_[key] = size;
    }
    // PEFT saves only the projection's output.
    static_cast<void>(config_.get("prefix_projection", false));
    saved_["prefix_projection"] = false;
    plan_.alternate_init =
        config_.has("init_weights") && config_.choice("init_weights", {"zero"}) == 0;
    require(base_.new_tokens.empty(),
            "{}: the model has new tokens, whose embeddings prefix tuning cannot train. Use LoRA.",
            config_.source());
  }

  void read_targets(int64_t rank, double alpha) {
    const bool is_lora = saved_["peft_type"] == "LORA";
    if (!is_lora) {
      for (const char* key :
           {"target_parameters", "trainable_token_indices", "ensure_weight_tying"})
        config_.reject_if_set(key);
    }
    const auto sized = [&, defaults = plan_.spec](double target_rank, double target_alpha) {
      LoraSpec spec = defaults;
      spec.rank = std::llround(target_rank);
      spec.scale = target_alpha / divisor(target_rank);
      return spec;
    };
    plan_.spec = sized(static_cast<double>(rank), alpha);
    const auto matched = match_targets(config_, family_, model_, targets_, base_.names, is_lora);
    const TargetPatterns ranks(config_, "rank_pattern");
    const TargetPatterns alphas(config_, "alpha_pattern");
    const auto spec_for = [&](const std::string& name, const MatchedTarget& match) {
      std::vector<std::string> names = base_.names.aliases_of(name);
      for (std::string& item : names) item += match.as_parameter ? ".weight" : "";
      const auto num_matrices = static_cast<double>(match.matrices);
      return sized(ranks.value_for(names, static_cast<double>(rank) * num_matrices, true),
                   alphas.value_for(names, alpha * num_matrices, false));
    };
    const auto spec_of = [&](const std::string& name) -> std::optional<LoraSpec> {
      if (!matched.contains(name)) return {};
      return spec_for(name, matched.at(name));
    };
    for (const std::string& module : base_.names.preserved()) {
      if (is_lora && plan_.spec.is_vanilla_lora())
        plan_.preserved_scales[module] = spec_for(module, {}).scale;
    }
    if (has_per_expert_adapters(base_.names, model_) &&
        (use_rslora_ || !config_.object("alpha_pattern").keys().empty()))
      config_.fail(use_rslora_ ? "use_rslora" : "alpha_pattern",
                   "cannot be used on an adapter with separate LoRA weights for each expert");
    for (const nn::LoraTarget& target : targets_) {
      const auto spec = spec_of(target.name);
      if (!spec) continue;
      check_target(target, *spec);
      plan_.modules.push_back(target.name);
      plan_.specs[target.name] = *spec;
    }
    plan_.embeddings.embedding.lora = spec_of(model_.embedding);
    plan_.embeddings.head.lora = spec_of(model_.head);
    require(plan_.spec.is_vanilla_lora() ||
                !(plan_.embeddings.embedding.lora || plan_.embeddings.head.lora),
            "{}: use_dora, lora_bias, PiSSA and OLoRA cannot be used on the embedding or the LM "
            "head. Name those in modules_to_save, and not in target_modules.",
            config_.source());
    plan_modules_to_save(plan_, config_, model_, base_);
    plan_trainable_tokens(plan_, config_, model_, base_.new_tokens, saved_);
    if (!config_.has("target_modules")) saved_["target_modules"] = family_.lora_targets;
    // A config that targets preserved modules came from PEFT, so it already has the checkpoint's
    // names.
    if (base_.names.preserved().empty() &&
        (model_.vision || family_.wrapper_prefix || (is_lora && model_.experts() != nullptr)))
      expand_targets(is_lora);
  }

  void check_target(const nn::LoraTarget& target, const LoraSpec& spec) const {
    if (target.is_parameter && spec.dropout > 0)
      config_.fail("lora_dropout",
                   "is not supported on experts or routers, here or in PEFT. Set it to 0, or adapt "
                   "only attention");
    if (target.is_parameter ? !spec.is_vanilla_lora()
                            : target.needs_low_rank && !spec.is_low_rank())
      config_.fail(
          "target_modules",
          formatted("includes {}, which only plain LoRA can adapt. Leave it out", target.name));
    if (spec.subtracts_init && spec.rank > std::min(target.in_features, target.out_features))
      config_.fail("r", formatted("exceeds {}, the maximum rank of {}. Lower it",
                                  std::min(target.in_features, target.out_features), target.name));
  }

  [[nodiscard]] double divisor(double rank) const { return use_rslora_ ? std::sqrt(rank) : rank; }

  [[nodiscard]] std::string transformers_name(const std::string& module) const {
    return base_.has_multimodal_wrapper ? family_.wrapped_name(module) : module;
  }

  /// Lists each target by its full name. PEFT expands patterns and short names differently where
  /// they match experts, and knows nothing of frozen or preserved parts.
  void expand_targets(bool is_lora) {
    saved_["target_modules"] = Json::array();
    if (is_lora) saved_["target_parameters"] = Json::array();
    if (plan_.spec.kind != LoraSpec::kVera)
      saved_["rank_pattern"] = saved_["alpha_pattern"] = Json::object();
    for (const char* key : {"exclude_modules", "layers_to_transform", "layers_pattern"})
      saved_.erase(key);
    const auto add = [&](const std::string& module, bool is_parameter, const LoraSpec& spec) {
      const std::string name = transformers_name(module);
      saved_[is_parameter ? "target_parameters" : "target_modules"].push_back(name);
      if (spec.rank == plan_.spec.rank && spec.scale == plan_.spec.scale) return;
      saved_["rank_pattern"][name] = spec.rank;
      saved_["alpha_pattern"][name] = spec.scale * divisor(static_cast<double>(spec.rank));
    };
    for (const nn::LoraTarget& target : targets_) {
      if (plan_.specs.contains(target.name))
        add(target.name, target.is_parameter, plan_.specs.at(target.name));
    }
    if (const auto& spec = plan_.embeddings.embedding.lora) add(model_.embedding, false, *spec);
    if (const auto& spec = plan_.embeddings.head.lora) add(model_.head, false, *spec);
    if (!model_.vision && !family_.wrapper_prefix) return;
    if (config_.has("modules_to_save")) saved_["modules_to_save"] = Json::array();
    for (const std::string& module : plan_.modules_to_save)
      saved_["modules_to_save"].push_back(transformers_name(module));
    if (const Json tokens = saved_.value("trainable_token_indices", Json()); tokens.is_object()) {
      Json& by_module = saved_["trainable_token_indices"] = Json::object();
      for (const auto& [module, ids] : tokens.items())
        by_module[module.substr(module.rfind('.') + 1)] = ids;
    }
  }

  /// PiSSA is saved as a LoRA of twice the rank, which applies to the unmodified base model.
  void double_ranks() {
    saved_["init_lora_weights"] = true;
    saved_["r"] = 2 * plan_.spec.rank;
    saved_["lora_alpha"] = config_.positive("lora_alpha", 8) * divisor(2);
    const Fields given(saved_, config_.source());
    const Fields ranks = given.object("rank_pattern");
    const Fields alphas = given.object("alpha_pattern");
    for (const std::string& key : ranks.keys()) saved_["rank_pattern"][key] = 2 * ranks.size(key);
    for (const std::string& key : alphas.keys())
      saved_["alpha_pattern"][key] = alphas.positive(key) * divisor(2);
  }

  const Fields& config_;
  const Family& family_;
  const nn::DecoderSpec& model_;
  const std::vector<nn::LoraTarget>& targets_;
  const AdapterBase& base_;
  Json saved_;
  AdapterPlan plan_;
  bool use_rslora_ = false;
};

}  // namespace

std::string AdapterPlan::tensor_parallel_blocker() const {
  if (spec.kind != LoraSpec::kLora) return std::array{"", "DoRA", "LoKr", "VeRA"}.at(spec.kind);
  if (spec.lora_bias) return "lora_bias";
  const auto is_partial = [](const nn::EmbeddingAdapterSpec& adapter) {
    return adapter.any() && !adapter.train_full;
  };
  return is_partial(embeddings.embedding) || is_partial(embeddings.head)
             ? "An adapter on the embedding or the LM head"
             : "";
}

AdapterPlan parse_adapter_config(const Fields& config, const Family& family,
                                 const nn::DecoderSpec& model,
                                 const std::vector<nn::LoraTarget>& targets,
                                 const AdapterBase& base) {
  return AdapterPlanner(config, family, model, targets, base).plan();
}

}  // namespace burnish::models
