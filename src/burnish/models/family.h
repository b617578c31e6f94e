#pragma once

#include <span>
#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/nn/spec.h"
#include "burnish/store/safetensors.h"

namespace burnish::models {

/// Everything specific to one Hugging Face `model_type`.
struct Family {
  std::string model_type;
  std::string architecture;
  std::string summary;
  /// Reads config.json, with the defaults of transformers' config class.
  nn::DecoderSpec (*make_spec)(const Fields& config);
  /// PEFT's default target_modules.
  std::vector<std::string> lora_targets{"q_proj", "v_proj"};
  /// Checkpoints of the base model, without an LM head, omit this prefix.
  std::string base_model_prefix = "model.";
  /// Suffixes of checkpoint tensors that are buffers, which loading skips.
  std::vector<std::string> buffer_suffixes{".rotary_emb.inv_freq"};
  /// Suffixes of the weights whose initial std is divided by sqrt(2 * num_layers), as in GPT-2.
  std::vector<std::string> depth_scaled_suffixes;
  /// Other model types that are the same model, or that wrap it as their `text_config`.
  std::vector<std::string> aliases;
  /// Substring replacements from checkpoint names to internal ones, in order. ^ anchors the start.
  std::vector<std::pair<std::string, std::string>> renames;
  /// Prefixes of tensors that are never loaded, but are copied into every saved model. See
  /// io/preserved.h.
  std::vector<std::string> preserved_prefixes;
  /// Whether checkpoints have multi-token prediction (MTP) layers.
  bool has_mtp_layers = false;
  /// Set if MTP layers differ from decoder layers. `preserved_prefixes` must then match just them.
  nn::LayerSpec (*make_mtp_layer)(const Fields& config, const nn::DecoderSpec& model,
                                  int64_t index) = nullptr;
  /// Whether PEFT matches target_modules against experts and routers, by their checkpoint names.
  bool lora_targets_experts = false;
  /// Buffers that are computed from the config, but that transformers expects in a checkpoint.
  std::vector<store::TensorSource> (*derived_buffers)(const Fields& config) = nullptr;
  std::vector<std::string> legacy_architectures;
  /// (checkpoint prefix, transformers module prefix), where the two differ. The longest match wins.
  /// Loading accepts either, and saving writes the first.
  std::vector<std::pair<std::string, std::string>> checkpoint_prefixes;
  /// The language model's prefix (inside its multimodal wrapper, on its own).
  std::optional<std::pair<std::string, std::string>> wrapper_prefix;

  [[nodiscard]] std::string internal_name(const std::string& stored) const;
  [[nodiscard]] std::string checkpoint_name(const std::string& internal) const;
  [[nodiscard]] std::string wrapped_name(const std::string& internal) const;
  [[nodiscard]] bool is_preserved(const std::string& internal) const;
};

/// Defined in families/registry.cpp.
std::span<const Family> families();

/// Resolves an alias or a multimodal wrapper to the config of the family's own model type.
Fields language_config(const Fields& config);

/// Rejects an unknown model type, a model for another task, and unsupported fields.
const Family& family_of(const Fields& config, bool classifier = false);

/// Rejects the fields that no family implements.
void reject_unsupported_fields(const Fields& config);

/// Sets a field of the language model, in `text_config` if there is one.
Fields with_text_field(const Fields& config, const std::string& key, const Json& value);

inline nn::DecoderSpec spec_from_config(const Fields& config) {
  return family_of(config).make_spec(config);
}

/// Whether the config is of a ...ForSequenceClassification model.
bool is_classifier(const Fields& config);

}  // namespace burnish::models
