#pragma once

#include <c10/core/GradMode.h>

#include <functional>

#include "burnish/ops/runtime/tensor.h"

/// All that Burnish takes from libtorch's autograd, whose headers are slow to compile.
namespace burnish::ops {

using NoGrad = c10::NoGradGuard;

/// Takes the outputs' gradients, undefined for an unused output, and returns the inputs'. What it
/// captures is what the node saves, and is freed as soon as it has run.
using Backward = std::function<Tensors(const Tensors& grads)>;

/// Joins outputs that a kernel computed to the graph, and returns the joined aliases. With
/// `trains_weights` the node is made even if no input needs a gradient. Inputs may be undefined.
Tensors record(const Tensors& inputs, Tensors outputs, bool trains_weights, Backward backward);

/// The weight as a tensor for ATen's own ops, whose gradient is then added into `weight.grad`.
Tensor leaf(const Weight& weight);

/// `x` as the start of a graph. Its gradient is put in `caught`, which must last until then.
Tensor capture_gradient(const Tensor& x, Tensor& caught);

/// Runs `body` now without saving anything, and once more during the backward pass.
Tensors recompute(const Tensors& inputs, std::function<Tensors(const Tensors&)> body);

/// Maps rows [first, first + x.size(0)) of some tensor to as many, of the same type and width.
/// Unless `value_wanted`, the result serves only to send a gradient back.
using TileFunction = std::function<Tensor(const Tensor& x, int64_t first, bool value_wanted)>;

/// As `recompute`, but both times on a tile of rows at once, so that only one tile's activations
/// ever exist.
Tensor recompute_in_tiles(const Tensor& x, int64_t tile_rows, TileFunction body, bool value_wanted);

/// stream + delta, in the stream's type.
Tensor residual_add(const Tensor& stream, const Tensor& delta);

/// Sends gradients back from outputs. Outputs that nothing trainable leads to are passed over.
void backward(const Tensors& outputs, const Tensors& grads);

}  // namespace burnish::ops
