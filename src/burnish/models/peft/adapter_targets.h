#pragma once

#include <regex>

#include "burnish/models/peft/adapter_config.h"

/// Reads the fields of a PEFT config that name parts of a model.
namespace burnish::models {

struct MatchedTarget {
  int64_t matrices = 1;       // how many fused matrices share the adapter
  bool as_parameter = false;  // a linear layer that was matched through target_parameters
};

/// The modules that a config targets. Only LoRA can target embeddings, experts and routers.
std::map<std::string, MatchedTarget> match_targets(const Fields& config, const Family& family,
                                                   const nn::DecoderSpec& model,
                                                   const std::vector<nn::LoraTarget>& targets,
                                                   const AdapterNames& names, bool is_lora);

/// rank_pattern or alpha_pattern: the first pattern that matches the end of a name gives its value.
class TargetPatterns {
 public:
  TargetPatterns(const Fields& config, const std::string& key);
  [[nodiscard]] double value_for(const std::vector<std::string>& names, double fallback,
                                 bool is_size) const;

 private:
  Fields values_;
  std::vector<std::pair<std::string, std::regex>> patterns_;
};

/// Adds the tensors that train in full: modules_to_save and biases. Call once targets are set.
void plan_modules_to_save(AdapterPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                          const AdapterBase& base);
/// Adds trainable tokens and resolves weight tying. Call last. Records `new_tokens` in `saved`.
void plan_trainable_tokens(AdapterPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                           const std::vector<int64_t>& new_tokens, Json& saved);

/// The token ids for the embedding, then for the LM head.
std::array<std::vector<int64_t>, 2> trainable_token_indices(const Fields& config,
                                                            const nn::DecoderSpec& model);

}  // namespace burnish::models
