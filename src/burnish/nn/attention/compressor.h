#pragma once

#include "burnish/nn/layers/linear.h"
#include "burnish/nn/layers/norm.h"

namespace burnish::nn {

/// Pools each block of `compress_rate` tokens into one KV entry. See CompressorSpec.
class Compressor {
 public:
  /// Uses the layer's KV cache from `column` on: the entries, then the pending projections.
  Compressor(Parameters& parameters, const CompressorSpec& spec, int64_t hidden_size, int64_t layer,
             int64_t column);

  /// The elements per token that `compress` all-gathers. A block may span context-parallel ranks,
  /// so it pools afterwards.
  static int64_t gathered_width(const CompressorSpec& spec) {
    return spec.compress_rate > 1 ? spec.projected_size() : spec.rope.head_dim;
  }

  /// [slots, head_dim]: each entry is at the slot of its block's last token. `cos_sin` is per
  /// token.
  [[nodiscard]] Tensor compress(const Tensor& x, const Tensor& cos_sin,
                                const ForwardContext& ctx) const;
  [[nodiscard]] const CompressorSpec& spec() const { return spec_; }
  [[nodiscard]] Linear& linear() { return projection_; }

 private:
  CompressorSpec spec_;
  int64_t layer_;
  int64_t column_;
  Linear projection_;
  Norm norm_;
  const ops::Weight* position_bias_ = nullptr;
};

}  // namespace burnish::nn
