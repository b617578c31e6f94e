#pragma once

#include "burnish/core/fields.h"
#include "burnish/nn/attention/rotary.h"

/// transformers 4 keeps RoPE's settings in `rope_theta` and `rope_scaling`, and transformers 5 in
/// `rope_parameters`. Both layouts are read, and both are written.
namespace burnish::models {

/// How multimodal RoPE shares a head's pairs among time, rows and columns.
struct MropeLayout {
  enum Kind : uint8_t {
    kNone,
    kChunked,
    kInterleaved,  // until rows and columns have their share
    kTimeLast,     // after rows and columns in turn, and so in the sections too
  };
  Kind kind = kNone;
  std::vector<int64_t> sections;
};

/// A family's ways, and its defaults for what a config leaves out.
struct RopeDefaults {
  int64_t max_positions = 0;
  double theta = 10000;
  bool interleaved = false;
  std::optional<double> partial_rotary_factor;  // of a head that turns; unset if it must be all
  std::optional<double> local_theta;  // if set, layers with a window have settings of their own
  std::optional<double> original_max_positions;
  const char* default_parameters = "{}";  // as JSON, where the config has none
  bool yarn_means_longrope = false;
  MropeLayout mrope;
};

/// One for all layers, or with a `local_theta`, one for full attention and then one for windows.
std::vector<nn::Rotary> read_rotaries(const Fields& config, int64_t head_dim,
                                      const RopeDefaults& style);

/// Adds whichever layout the config lacks.
void write_both_rope_layouts(Json& config, const std::vector<nn::Rotary>& rotaries);

/// A head's rates are listed before any weight has shown that its size is real.
void check_head_dim(const Fields& config, const std::string& key, int64_t head_dim);

}  // namespace burnish::models
