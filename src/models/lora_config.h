#pragma once

#include <string>
#include <vector>

#include "burnish/models/family.h"
#include "burnish/nn/linear.h"

namespace burnish::models {

/// What a PEFT config asks of one model.
struct LoraPlan {
  std::vector<std::string> modules;  // the targets, in the model's order
  nn::LoraSpec spec;                 // of a target that no pattern names
  nn::LoraSpecs specs;
  bool gaussian = false;
  std::string config_text;  // to save with the adapter
};

/// Every field is honoured, or refused by name.
LoraPlan plan_lora(const Fields& config, const Family& family, const nn::DecoderSpec& model,
                   const std::vector<nn::LoraTarget>& targets);

}  // namespace burnish::models
