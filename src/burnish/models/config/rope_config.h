#pragma once

#include "burnish/core/fields.h"
#include "burnish/nn/attention/rotary.h"

/// transformers 4 keeps RoPE's settings in `rope_theta` and `rope_scaling`, and transformers 5 in
/// `rope_parameters`. Both layouts are read, and both are written.
namespace burnish::models {

/// How multimodal RoPE (M-RoPE) assigns the rotary frequencies to time, height and width.
struct MropeLayout {
  enum Kind : uint8_t {
    kNone,
    kChunked,      // three contiguous sections
    kInterleaved,  // round-robin, until height and width have filled their sections
    kTimeLast,     // height and width alternate, then time; `sections` has that order too
  };
  Kind kind = kNone;
  std::vector<int64_t> sections;
};

/// A family's RoPE variant, and its defaults for fields that config.json omits.
struct RopeDefaults {
  int64_t max_positions = 0;
  double theta = 10000;
  bool interleaved = false;
  std::optional<double>
      partial_rotary_factor;          // unset if the family always rotates all of head_dim
  std::optional<double> local_theta;  // if set, sliding-window layers have their own RoPE
  std::optional<double> original_max_positions;
  const char* default_parameters = "{}";  // JSON, used if the config has none
  bool yarn_means_longrope = false;
  MropeLayout mrope;
};

/// One RoPE for all layers. With `local_theta`, two: for full attention, then for sliding windows.
std::vector<nn::Rotary> read_rotaries(const Fields& config, int64_t head_dim,
                                      const RopeDefaults& defaults);

/// Adds whichever layout the config lacks.
void write_both_rope_layouts(Json& config, const std::vector<nn::Rotary>& rotaries);

/// Bounds head_dim, because RoPE frequencies are allocated before any weight's shape is checked.
void check_head_dim(const Fields& config, const std::string& key, int64_t head_dim);

}  // namespace burnish::models
