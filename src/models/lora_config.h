#pragma once

#include <string>
#include <vector>

#include "burnish/models/adapter_names.h"
#include "burnish/nn/linear.h"
#include "burnish/nn/table_adapter.h"

namespace burnish::models {

/// What a PEFT config asks of one model.
struct LoraPlan {
  std::vector<std::string> modules;  // the targets, in the model's order
  nn::LoraSpec spec;                 // of a target that no pattern names
  nn::LoraSpecs specs;
  bool gaussian = false;
  std::string config_text;  // to save with the adapter

  nn::TableSpecs tables;
  /// The base's tensors that train whole, with their names in the adapter.
  std::map<std::string, std::string> copies;
  std::set<std::string> saved_modules;  // that modules_to_save picks
  int64_t prefix = 0;

  bool starts_damaged = false;    // the config asks for a start that changes the model
  bool starts_other_way = false;  // LoKr's second side is zero, and not its first; or a prefix is
  bool starts_by_qr = false;      // OLoRA, which is otherwise treated as PiSSA is
  int64_t svd_rounds = -1;        // of PiSSA's quick decomposition, if it is not exact

  std::vector<std::string> unknown_fields;  // of a saved config, which switch nothing on
  /// Of a saved adapter's modules in carried parts: the scale of each, if it is a plain LoRA.
  std::map<std::string, double> carried_scales;

  struct Vera {
    int64_t key = 0;
    double inner_start = 0;
    bool saves_projections = true;
  } vera;

  /// What it does that needs whole matrices on each tensor rank, if anything.
  [[nodiscard]] std::string uncut_feature() const;
};

/// What a model offers to an adapter beside its targets.
struct AdapterBase {
  AdapterNames names;
  bool is_wrapped = false;  // the checkpoint's class holds the language model beside other parts
  /// The names of the tensors that are held together, for each parameter that can be copied.
  std::vector<std::vector<std::string>> parameters;
  /// Those of the others.
  std::vector<std::string> frozen;
  std::vector<int64_t> new_tokens;  // whose rows must train, since the base has not learnt them
};

/// Every field is honoured, or refused by name. A saved adapter's config is read as PEFT reads it
/// when loading: names may match nothing, and what only shaped its start or its training passes.
LoraPlan plan_lora(const Fields& config, const Family& family, const nn::DecoderSpec& model,
                   const std::vector<nn::LoraTarget>& targets, const AdapterBase& base);

}  // namespace burnish::models
