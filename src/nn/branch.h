#pragma once

#include <optional>

#include "burnish/nn/norm.h"

namespace burnish::nn {

/// The residual stream, in fp32, and a block's output that is yet to be added to it. The next norm
/// does the addition, in the same pass over memory.
struct Residual {
  Tensor stream;
  Tensor delta;  // may be undefined

  [[nodiscard]] Tensor sum() const;
  /// Those that are defined, and back.
  [[nodiscard]] Tensors list() const {
    return delta.defined() ? Tensors{stream, delta} : Tensors{stream};
  }
  static Residual of(const Tensors& list) {
    return {list[0], list.size() > 1 ? list[1] : Tensor()};
  }
};

/// A block's way out of the residual stream, and back in.
class Branch {
 public:
  struct Entered {
    Tensor stream;
    Tensor input;  // the block's
    // With hyper-connections, for each token: how to write to the streams, and to mix them.
    Tensor shares;
    Tensor mixing;
  };

  Branch(Parameters& parameters, const BranchSpec& spec, int64_t width);

  [[nodiscard]] Entered enter(const Residual& in, at::ScalarType type) const;
  /// What the block's output adds to the stream.
  [[nodiscard]] Tensor leave(const Tensor& out) const;
  [[nodiscard]] static Residual join(const Entered& entered, const Tensor& delta);
  /// Whether the backward pass needs the block's output.
  [[nodiscard]] bool reads_output() const { return after_ || hyper_; }

 private:
  [[nodiscard]] Entered enter_streams(const Tensor& streams, at::ScalarType type) const;

  std::optional<Norm> before_;
  std::optional<Norm> after_;
  double scale_;
  std::optional<double> restart_;
  std::optional<HyperSpec> hyper_;
  const ops::Weight* projection_ = nullptr;
  const ops::Weight* offsets_ = nullptr;
  const ops::Weight* gains_ = nullptr;
};

}  // namespace burnish::nn
