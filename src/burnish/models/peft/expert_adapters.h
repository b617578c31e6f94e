#pragma once

#include "burnish/models/peft/adapter_config.h"

/// In transformers 4 each expert was a module, so PEFT saved separate LoRA weights for each.
namespace burnish::models {

bool has_per_expert_adapters(const AdapterNames& names, const nn::DecoderSpec& model);

/// Converts those to the equivalent LoRA weights for a layer's stacked experts.
void stack_expert_adapters(store::StoredTensors& stored, const AdapterPlan& plan,
                           const nn::DecoderSpec& model);

}  // namespace burnish::models
