#pragma once

#include "burnish/models/io/weight_bindings.h"
#include "burnish/models/peft/adapter_config.h"

namespace burnish::models {

constexpr std::array<const char*, 2> kVeraNames{"base_model.vera_A", "base_model.vera_B"};

/// Gives a tensor of the base in fp32, as checkpoints hold it.
using BaseReader = std::function<Tensor(const std::string& name)>;

/// Gives some of an adapter's tensors the values that PEFT starts them with. Those that start at
/// zero are left as they are. Every rank must call it, and `publish` must follow.
void init_adapter(const AdapterPlan& plan, const nn::DecoderSpec& model,
                  const std::vector<WeightBinding>& tensors, const BaseReader& base, uint64_t seed);

}  // namespace burnish::models
