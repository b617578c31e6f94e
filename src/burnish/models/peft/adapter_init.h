#pragma once

#include "burnish/models/io/weight_bindings.h"
#include "burnish/models/peft/adapter_config.h"

namespace burnish::models {

constexpr std::array<const char*, 2> kVeraNames{"base_model.vera_A", "base_model.vera_B"};

/// Reads a base model tensor in fp32, in its checkpoint layout.
using BaseReader = std::function<Tensor(const std::string& name)>;

/// Initializes adapter tensors as PEFT does. Those that start at zero are left untouched.
/// Collective: all ranks must call it, and `sync_replicas` must follow.
void init_adapter(const AdapterPlan& plan, const nn::DecoderSpec& model,
                  const std::vector<WeightBinding>& tensors, const BaseReader& base, uint64_t seed);

}  // namespace burnish::models
