#pragma once

#include "burnish/core/fields.h"
#include "burnish/nn/rotary.h"

/// transformers 4 keeps RoPE's settings in `rope_theta` and `rope_scaling`, and transformers 5 in
/// `rope_parameters`. Both layouts are read, and both are written.
namespace burnish::models {

nn::Rotary read_rotary(const Fields& config, int64_t head_dim, int64_t default_positions);

/// Adds whichever layout the config lacks.
void write_both_rope_layouts(Json& config);

}  // namespace burnish::models
