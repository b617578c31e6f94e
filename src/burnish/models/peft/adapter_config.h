#pragma once

#include <string>
#include <vector>

#include "burnish/models/peft/adapter_names.h"
#include "burnish/nn/layers/linear.h"
#include "burnish/nn/peft/embedding_adapter.h"

namespace burnish::models {

/// A PEFT config, resolved against one model.
struct AdapterPlan {
  std::vector<std::string> modules;  // the targets, in the model's order
  nn::LoraSpec spec;                 // for targets that no rank_pattern or alpha_pattern matches
  nn::LoraSpecs specs;
  bool gaussian = false;
  std::string config_json;  // to save with the adapter

  nn::EmbeddingAdapterSpecs embeddings;
  /// Base tensors that train in full, mapped to their names in the adapter.
  std::map<std::string, std::string> trainable_copies;
  std::set<std::string> modules_to_save;  // the matched modules' full names
  int64_t num_virtual_tokens = 0;

  bool nonidentity_init = false;  // the adapter would change the model's output from step 0
  bool alternate_init = false;    // LoKr: w2 starts at zero instead of w1. Prefix tuning: zeros.
  bool qr_init = false;           // OLoRA, which is otherwise handled like PiSSA
  int64_t svd_iterations = -1;    // of PiSSA's randomized SVD; -1 for an exact one

  std::vector<std::string> unknown_fields;  // in a saved config; they enable nothing
  /// The scale of each vanilla LoRA module that a saved adapter has in preserved parts.
  std::map<std::string, double> preserved_scales;

  struct Vera {
    int64_t prng_key = 0;
    double d_initial = 0;
    bool save_projection = true;
  } vera;

  /// The feature, if any, that rules out tensor parallelism.
  [[nodiscard]] std::string tensor_parallel_blocker() const;
};

/// What adapter planning needs to know of the base model, beyond its LoRA targets.
struct AdapterBase {
  AdapterNames names;
  bool has_multimodal_wrapper = false;
  /// For each parameter that can train in full, the names of the tensors that are fused in it.
  std::vector<std::vector<std::string>> parameters;
  /// Tensors that cannot: quantized weights and experts.
  std::vector<std::string> frozen;
  std::vector<int64_t> new_tokens;  // their embeddings must train, as the base never learned them
};

/// Every field is either honored or rejected by name. A saved adapter's config is read as PEFT
/// reads it: names may match nothing, and fields that only affected initialization or training are
/// ignored.
AdapterPlan parse_adapter_config(const Fields& config, const Family& family,
                                 const nn::DecoderSpec& model,
                                 const std::vector<nn::LoraTarget>& targets,
                                 const AdapterBase& base);

}  // namespace burnish::models
