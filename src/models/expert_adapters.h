#pragma once

#include "burnish/models/lora_config.h"

/// In transformers 4 each expert was a module, so PEFT saved LoRA factors for each of them.
namespace burnish::models {

bool has_adapters_for_each_expert(const AdapterNames& names, const nn::DecoderSpec& model);

/// Replaces those by the factors of a layer's stacked experts, which compute the same.
void stack_expert_adapters(store::StoredTensors& stored, const LoraPlan& plan,
                           const nn::DecoderSpec& model);

}  // namespace burnish::models
