#pragma once

#include <span>
#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/nn/spec.h"

namespace burnish::models {

/// All that is particular to one `model_type`.
struct Family {
  std::string model_type;
  std::string architecture;
  std::string summary;
  /// Reads config.json, with the defaults of transformers' config class.
  nn::DecoderSpec (*describe)(const Fields& config);
  /// What PEFT adapts when no target is named.
  std::vector<std::string> lora_targets{"q_proj", "v_proj"};
  /// Checkpoints of the model without its head leave this off each name.
  std::string prefix = "model.";
  /// The endings of stored tensors that are not weights.
  std::vector<std::string> buffers{".rotary_emb.inv_freq"};
  /// The endings of the weights that start smaller, by the root of the number of residual sums.
  std::vector<std::string> scaled_by_depth;
};

std::span<const Family> families();

/// Refuses an unknown model type, a model for another task, and fields that no family implements.
const Family& family_of(const Fields& config, bool classifier = false);

/// Whether the config is of a ...ForSequenceClassification model.
bool names_classifier(const Fields& config);

}  // namespace burnish::models
