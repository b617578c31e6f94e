#pragma once

#include <c10/core/GradMode.h>

#include <functional>

#include "burnish/ops/runtime/tensor.h"

/// A thin wrapper over libtorch's autograd, whose headers are slow to compile.
namespace burnish::ops {

using NoGrad = c10::NoGradGuard;

/// Maps the outputs' gradients (undefined for an unused output) to the inputs'. Its captures are
/// the node's saved tensors, and are freed as soon as it has run.
using Backward = std::function<Tensors(const Tensors& grads)>;

/// Attaches a kernel's outputs to the autograd graph, and returns the attached aliases. With
/// `has_trainable_weights`, the node is created even if no input needs a gradient. Inputs may be
/// undefined.
Tensors record(const Tensors& inputs, Tensors outputs, bool has_trainable_weights,
               Backward backward);

/// The weight as a differentiable tensor for ATen ops. Its gradient accumulates into `weight.grad`.
Tensor leaf(const Weight& weight);

/// Detaches `x` as the start of a graph. Its gradient is stored in `captured`, which must outlive
/// the backward pass.
Tensor capture_gradient(const Tensor& x, Tensor& captured);

/// Activation checkpointing: runs `body` without saving anything, and again in the backward pass.
Tensors recompute(const Tensors& inputs, std::function<Tensors(const Tensors&)> body);

/// Maps the rows [first, first + x.size(0)) of some tensor to a result of the same shape and dtype.
/// Without `need_output`, the result is used only for its backward pass.
using TileFunction = std::function<Tensor(const Tensor& x, int64_t first, bool need_output)>;

/// Like `recompute`, but one tile of rows at a time, so that only one tile's activations are ever
/// live.
Tensor recompute_in_tiles(const Tensor& x, int64_t tile_rows, TileFunction body, bool need_output);

/// residual + delta, in the residual's dtype.
Tensor residual_add(const Tensor& residual, const Tensor& delta);

/// Backpropagates from `outputs`, skipping those that require no gradient.
void backward(const Tensors& outputs, const Tensors& grads);

}  // namespace burnish::ops
