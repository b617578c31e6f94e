#pragma once

#include <array>

#include "burnish/models/family.h"

/// Multi-token prediction (MTP), as in DeepSeek-V3. Checkpoints number the MTP layers after the
/// decoder's own.
namespace burnish::models {

/// Checkpoint names of each MTP layer's copies of the embedding and the LM head.
constexpr std::array<const char*, 2> kMtpSharedWeights{"embed_tokens.weight",
                                                       "shared_head.head.weight"};

int64_t read_num_mtp_layers(const Family& family, const Fields& config);

nn::DecoderSpec spec_with_mtp(const Family& family, const Fields& config);

}  // namespace burnish::models
