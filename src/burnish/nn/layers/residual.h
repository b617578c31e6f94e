#pragma once

#include <optional>

#include "burnish/nn/layers/norm.h"

namespace burnish::nn {

/// The residual stream, in fp32, and a block's output that is yet to be added to it. The next norm
/// does the addition, in the same pass over memory.
struct Residual {
  Tensor stream;
  Tensor delta;  // may be undefined

  [[nodiscard]] Tensor sum() const;
  /// Those that are defined, and back.
  [[nodiscard]] Tensors to_list() const {
    return delta.defined() ? Tensors{stream, delta} : Tensors{stream};
  }
  static Residual from_list(const Tensors& list) {
    return {list[0], list.size() > 1 ? list[1] : Tensor()};
  }
};

/// A block's way out of the residual stream, and back in.
class ResidualBranch {
 public:
  struct Input {
    Tensor stream;
    Tensor hidden;  // the block's
    // With hyper-connections, for each token: how to write to the streams, and to mix them.
    Tensor write_weights;
    Tensor stream_mixing;
  };

  ResidualBranch(Parameters& parameters, const ResidualBranchSpec& spec, int64_t width);

  [[nodiscard]] Input pre_block(const Residual& in, at::ScalarType type) const;
  /// What the block's output adds to the stream.
  [[nodiscard]] Tensor post_block(const Tensor& out) const;
  [[nodiscard]] static Residual add_to_stream(const Input& entered, const Tensor& delta);
  /// Whether the backward pass needs the block's output.
  [[nodiscard]] bool saves_block_output() const { return post_norm_ || hyper_connection_; }

 private:
  [[nodiscard]] Input read_hyper_streams(const Tensor& streams, at::ScalarType type) const;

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
