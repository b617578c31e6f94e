#pragma once

#include <array>

#include "burnish/models/family.h"

/// Multi-token prediction. Checkpoints hold its layers past the last of the others.
namespace burnish::models {

/// What a checkpoint calls each MTP layer's copies of the embedding and the head.
constexpr std::array<const char*, 2> kMtpSharedWeights{"embed_tokens.weight",
                                                       "shared_head.head.weight"};

/// How many the config promises.
int64_t read_num_mtp_layers(const Family& family, const Fields& config);

nn::DecoderSpec spec_with_mtp(const Family& family, const Fields& config);

}  // namespace burnish::models
