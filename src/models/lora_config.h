#pragma once

#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/models/family.h"
#include "burnish/nn/linear.h"

namespace burnish::models {

/// What a PEFT adapter_config.json asks of one model.
struct LoraPlan {
  nn::LoraSpec spec;
  std::vector<std::string> modules;  // whole names
  bool gaussian = false;             // how the first factor starts
  std::string config_text;           // to save with the adapter
};

/// Honours or refuses every field. `modules` are the model's linear layers, by whole name.
LoraPlan plan_lora(const Fields& config, const Family& family, const nn::DecoderSpec& model,
                   const std::vector<std::string>& modules);

}  // namespace burnish::models
