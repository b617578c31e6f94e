#pragma once

#include <span>
#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/nn/spec.h"
#include "burnish/store/safetensors.h"

namespace burnish::models {

/// All that is particular to one `model_type`.
struct Family {
  std::string model_type;
  std::string architecture;
  std::string summary;
  /// Reads config.json, with the defaults of transformers' config class.
  nn::DecoderSpec (*make_spec)(const Fields& config);
  /// What PEFT adapts when no target is named.
  std::vector<std::string> lora_targets{"q_proj", "v_proj"};
  /// Checkpoints of the model without its head leave this off each name.
  std::string base_model_prefix = "model.";
  /// The endings of stored tensors that are not weights.
  std::vector<std::string> buffer_suffixes{".rotary_emb.inv_freq"};
  /// The endings of the weights that start smaller, by the root of the number of residual sums.
  std::vector<std::string> depth_scaled_suffixes;
  /// Other model types that are the same model, or that hold it as their `text_config`.
  std::vector<std::string> aliases;
  /// Parts of stored names, and what Burnish calls them, tried in order. ^ is a name's start.
  std::vector<std::pair<std::string, std::string>> renames;
  /// The beginnings of stored tensors that belong to parts which are only carried into results,
  /// such as a vision tower.
  std::vector<std::string> preserved_prefixes;
  /// Whether checkpoints have layers past the last, which predict further tokens.
  bool has_mtp_layers = false;
  /// One of those, if they have a form of their own. They are then what is `left_out`.
  nn::LayerSpec (*make_mtp_layer)(const Fields& config, const nn::DecoderSpec& model,
                                  int64_t number) = nullptr;
  /// Whether PEFT takes target_modules to cover experts and routers, by their checkpoint names.
  bool lora_targets_experts = false;
  /// Buffers that follow from the config, but that transformers looks for in a checkpoint.
  std::vector<store::TensorSource> (*derived_buffers)(const Fields& config) = nullptr;
  std::vector<std::string> legacy_architectures;
  /// How names begin in checkpoints, and in transformers' modules, where the two differ. The
  /// longest that fits counts. Either is read, and the first is written.
  std::vector<std::pair<std::string, std::string>> checkpoint_prefixes;
  /// How the language model's names begin in a model that holds it as its `text_config`, and alone.
  std::optional<std::pair<std::string, std::string>> wrapper_prefix;

  [[nodiscard]] std::string internal_name(const std::string& stored) const;
  [[nodiscard]] std::string checkpoint_name(const std::string& own) const;
  [[nodiscard]] std::string wrapped_name(const std::string& own) const;
  [[nodiscard]] bool is_preserved(const std::string& own) const;
};

std::span<const Family> families();

/// The config under its family's own model type.
Fields language_config(const Fields& config);

/// Refuses an unknown model type, a model for another task, and fields that no family implements.
const Family& family_of(const Fields& config, bool classifier = false);

/// Refuses the fields that no family implements.
void reject_unsupported_fields(const Fields& config);

/// With a field of the language model changed, wherever the config keeps it.
Fields with_text_field(const Fields& config, const std::string& key, const Json& value);

inline nn::DecoderSpec spec_from_config(const Fields& config) {
  return family_of(config).make_spec(config);
}

/// Whether the config is of a ...ForSequenceClassification model.
bool is_classifier(const Fields& config);

}  // namespace burnish::models
