#pragma once

#include "burnish/nn/layers/linear.h"
#include "burnish/nn/layers/norm.h"

namespace burnish::nn {

class Compressor {
 public:
  /// It has the layer's cache from `column` on, and keeps the entries first.
  Compressor(Parameters& parameters, const CompressorSpec& spec, int64_t width, int64_t layer,
             int64_t column);

  /// [slots, size]: each entry is at the slot of its block's last token. `angles` are the tokens'.
  [[nodiscard]] Tensor compress(const Tensor& x, const Tensor& angles,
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
