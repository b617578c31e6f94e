#pragma once

#include <optional>

#include "burnish/nn/layers/norm.h"

namespace burnish::nn {

/// The fp32 residual stream, and a block's output that is still to be added to it. The next norm
/// fuses that addition.
struct Residual {
  Tensor stream;
  Tensor delta;  // may be undefined

  [[nodiscard]] Tensor sum() const;
  /// To and from the list of its defined tensors, for autograd.
  [[nodiscard]] Tensors to_list() const {
    return delta.defined() ? Tensors{stream, delta} : Tensors{stream};
  }
  static Residual from_list(const Tensors& list) {
    return {list[0], list.size() > 1 ? list[1] : Tensor()};
  }
};

/// Connects a block to the residual stream: pre-norm, post-norm, scaling, or hyper-connections.
class ResidualBranch {
 public:
  struct Input {
    Tensor stream;
    Tensor hidden;  // the block's input
    // Per token, with hyper-connections: the weights that write the output to each stream, and the
    // matrix that mixes the streams.
    Tensor write_weights;
    Tensor stream_mixing;
  };

  ResidualBranch(Parameters& parameters, const ResidualBranchSpec& spec, int64_t hidden_size);

  [[nodiscard]] Input pre_block(const Residual& in, at::ScalarType dtype) const;
  /// The block's output as it is added to the stream.
  [[nodiscard]] Tensor post_block(const Tensor& out) const;
  [[nodiscard]] static Residual add_to_stream(const Input& input, const Tensor& delta);
  /// Whether the backward pass needs the block's output.
  [[nodiscard]] bool saves_block_output() const { return post_norm_ || hyper_connection_; }

 private:
  [[nodiscard]] Input read_hyper_streams(const Tensor& streams, at::ScalarType dtype) const;

  std::optional<Norm> pre_norm_;
  std::optional<Norm> post_norm_;
  double scale_;
  std::optional<double> normed_residual_scale_;
  std::optional<HyperConnectionSpec> hyper_connection_;
  const ops::Weight* projection_ = nullptr;
  const ops::Weight* base_ = nullptr;
  const ops::Weight* gains_ = nullptr;
};

}  // namespace burnish::nn
