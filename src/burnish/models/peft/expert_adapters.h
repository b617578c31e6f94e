#pragma once

#include "burnish/models/peft/adapter_config.h"

/// In transformers 4 each expert was a module, so PEFT saved LoRA factors for each of them.
namespace burnish::models {

bool has_per_expert_adapters(const AdapterNames& names, const nn::DecoderSpec& model);

/// Replaces those by the factors of a layer's stacked experts, which compute the same.
void stack_expert_adapters(store::StoredTensors& stored, const AdapterPlan& plan,
                           const nn::DecoderSpec& model);

}  // namespace burnish::models
