#pragma once

#include <regex>

#include "burnish/models/peft/adapter_config.h"

/// Reads the fields of a PEFT config that name parts of a model.
namespace burnish::models {

struct MatchedTarget {
  int64_t matrices = 1;       // that it was picked as
  bool as_parameter = false;  // a linear module, whose weight target_parameters names
};

/// The targets and tables that a config picks. Only LoRA reaches tables, experts and routers.
std::map<std::string, MatchedTarget> match_targets(const Fields& config, const Family& family,
                                                   const nn::DecoderSpec& model,
                                                   const std::vector<nn::LoraTarget>& targets,
                                                   const AdapterNames& names, bool is_lora);

/// A setting's value for each target: that of the first pattern which its name ends with, if any.
class TargetPatterns {
 public:
  TargetPatterns(const Fields& config, const std::string& key);
  [[nodiscard]] double value_for(const std::vector<std::string>& names, double usual,
                                 bool is_size) const;

 private:
  Fields values_;
  std::vector<std::pair<std::string, std::regex>> patterns_;
};

/// Adds what trains whole to a plan that has its targets: modules_to_save, and biases.
void plan_modules_to_save(AdapterPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                          const AdapterBase& base);
/// Then the rows of tokens, and the tie between the tables. New tokens are added to `saved`.
void plan_trainable_tokens(AdapterPlan& plan, const Fields& config, const nn::DecoderSpec& model,
                           const std::vector<int64_t>& new_tokens, Json& saved);

/// trainable_token_indices: those of the embedding, and of the head.
std::array<std::vector<int64_t>, 2> trainable_token_indices(const Fields& config,
                                                            const nn::DecoderSpec& model);

}  // namespace burnish::models
