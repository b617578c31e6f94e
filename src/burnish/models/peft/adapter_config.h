#pragma once

#include <string>
#include <vector>

#include "burnish/models/peft/adapter_names.h"
#include "burnish/nn/layers/linear.h"
#include "burnish/nn/peft/embedding_adapter.h"

namespace burnish::models {

/// What a PEFT config asks of one model.
struct AdapterPlan {
  std::vector<std::string> modules;  // the targets, in the model's order
  nn::LoraSpec spec;                 // of a target that no pattern names
  nn::LoraSpecs specs;
  bool gaussian = false;
  std::string config_json;  // to save with the adapter

  nn::EmbeddingAdapterSpecs embeddings;
  /// The base's tensors that train whole, with their names in the adapter.
  std::map<std::string, std::string> trainable_copies;
  std::set<std::string> modules_to_save;  // that modules_to_save picks
  int64_t num_virtual_tokens = 0;

  bool nonidentity_init = false;  // the config asks for a start that changes the model
  bool alternate_init = false;    // LoKr's second side is zero, and not its first; or a prefix is
  bool qr_init = false;           // OLoRA, which is otherwise treated as PiSSA is
  int64_t svd_iterations = -1;    // of PiSSA's quick decomposition, if it is not exact

  std::vector<std::string> unknown_fields;  // of a saved config, which switch nothing on
  /// Of a saved adapter's modules in carried parts: the scale of each, if it is a plain LoRA.
  std::map<std::string, double> preserved_scales;

  struct Vera {
    int64_t prng_key = 0;
    double d_initial = 0;
    bool save_projection = true;
  } vera;

  /// What it does that needs whole matrices on each tensor rank, if anything.
  [[nodiscard]] std::string tensor_parallel_blocker() const;
};

/// What a model offers to an adapter beside its targets.
struct AdapterBase {
  AdapterNames names;
  bool has_multimodal_wrapper =
      false;  // the checkpoint's class holds the language model beside other parts
  /// The names of the tensors that are held together, for each parameter that can be copied.
  std::vector<std::vector<std::string>> parameters;
  /// Those of the others.
  std::vector<std::string> frozen;
  std::vector<int64_t> new_tokens;  // whose rows must train, since the base has not learnt them
};

/// Every field is honoured, or refused by name. A saved adapter's config is read as PEFT reads it
/// when loading: names may match nothing, and what only shaped its start or its training passes.
AdapterPlan parse_adapter_config(const Fields& config, const Family& family,
                                 const nn::DecoderSpec& model,
                                 const std::vector<nn::LoraTarget>& targets,
                                 const AdapterBase& base);

}  // namespace burnish::models
