#pragma once

#include <optional>
#include <vector>

#include "burnish/nn/linear.h"
#include "burnish/ops/norm.h"

namespace burnish::nn {

class Norm {
 public:
  Norm(Parameters& parameters, const NormSpec& spec, int64_t width);
  [[nodiscard]] ops::NormWeights weights() const;

 private:
  double eps_;
  const ops::Weight* weight_;
  const ops::Weight* bias_;
};

/// The residual stream, in fp32, and a block's output that is yet to be added to it. The next norm
/// does the addition, in the same pass over memory.
struct Residual {
  Tensor stream;
  Tensor delta;

  [[nodiscard]] Tensor sum() const;
};

/// What a layer's forward pass leaves for the backward pass.
enum class Saving : uint8_t {
  kAll,
  kAllButMlp,  // whose wide activations are made again, a tile of tokens at a time
  kReplay,     // likewise, and the layer's result is not needed: it ran once before
};

/// A token's bytes in a layer's saved activations.
struct SavedBytes {
  int64_t mlp = 0;
  int64_t others = 0;
};

/// A pre-norm transformer layer: attention, then an MLP.
class Layer {
 public:
  Layer(Parameters& parameters, const LayerSpec& spec, int64_t width, int64_t index);

  /// With `kept_rows`, the work after attention is done for those tokens alone.
  [[nodiscard]] Residual forward(const Residual& in, const Pass& pass, const Tensor& kept_rows,
                                 Saving saving) const;

  [[nodiscard]] std::vector<Linear*> linears() {
    return {&qkv_, &attention_out_, &mlp_in_, &mlp_out_};
  }
  /// Given the size of the compute type.
  [[nodiscard]] SavedBytes saved_bytes(int64_t element_size) const;

 private:
  [[nodiscard]] Tensor attend(const Tensor& x, const Pass& pass) const;
  [[nodiscard]] Tensor mlp(const Tensor& x, const Pass& pass, Saving saving) const;
  [[nodiscard]] uint32_t site(std::string_view name) const;

  LayerSpec spec_;  // with this tensor rank's heads and width
  int64_t width_;
  int64_t index_;
  Norm attention_norm_;
  Linear qkv_;
  std::optional<std::pair<Norm, Norm>> head_norms_;
  Linear attention_out_;
  Norm mlp_norm_;
  Linear mlp_in_;
  Linear mlp_out_;
};

}  // namespace burnish::nn
