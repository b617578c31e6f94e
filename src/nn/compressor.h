#pragma once

#include "burnish/nn/linear.h"
#include "burnish/nn/norm.h"

namespace burnish::nn {

class Compressor {
 public:
  /// It has the layer's cache from `column` on, and keeps the entries first.
  Compressor(Parameters& parameters, const CompressorSpec& spec, int64_t width, int64_t layer,
             int64_t column);

  /// [slots, size]: each entry is at the slot of its block's last token. `angles` are the tokens'.
  [[nodiscard]] Tensor entries(const Tensor& x, const Tensor& angles, const Pass& pass) const;
  [[nodiscard]] const CompressorSpec& spec() const { return spec_; }
  [[nodiscard]] Linear& linear() { return in_; }

 private:
  CompressorSpec spec_;
  int64_t layer_;
  int64_t column_;
  Linear in_;
  Norm norm_;
  const ops::Weight* bias_ = nullptr;
};

}  // namespace burnish::nn
