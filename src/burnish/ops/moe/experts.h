#pragma once

#include "burnish/ops/moe/expert_rows.h"
#include "burnish/ops/quant/fp8.h"
#include "burnish/ops/quant/quantized.h"

namespace burnish::ops {

/// One linear layer of several experts.
struct StackedLinear {
  Weight weight;  // each expert's [out, in] or its transpose, one below the other
  Weight bias;    // fp32 [experts * out], optional
  // LoRA, if there is any. These get their gradients through autograd, in fp32.
  Tensor lora_a;  // [experts, rank, in]
  Tensor lora_b;  // [experts, out, rank]
  double scale = 1;
  std::optional<QuantizedMatrix> quantized;  // in place of the weight
};

struct ExpertWeights {
  int64_t first = 0;  // the number of the first expert that is here
  int64_t count = 0;
  StackedLinear gate_up;
  StackedLinear down;  // has no bias
  GateOptions gate;
  bool transposed = false;
  bool interleaved = false;  // `in` gives gates and values in turn, as against in halves
  Fp8 fp8;
};

/// For each token of x, the sum over its `chosen` experts of weight * out(gate(in(x))). Experts
/// that are not here add nothing, and no token is dropped. `chosen` is int64 [tokens, k], and
/// `weights` is fp32 of that shape. Unless `value_wanted`, the result serves only to send a
/// gradient back.
Tensor experts(const Tensor& x, const Tensor& chosen, const Tensor& weights,
               const ExpertWeights& stack, bool value_wanted = true);

/// The two passes with no graph, for experts that have no adapters and do not interleave. The first
/// fills `kept` [choices, in's outputs]. The second returns the gradients of x and the weights.
Tensor experts_forward(const Tensor& x, const Tensor& chosen, const Tensor& weights,
                       const ExpertWeights& stack, const Tensor& kept);
Tensors experts_backward(const Tensor& x, const Tensor& chosen, const Tensor& weights,
                         const ExpertWeights& stack, const Tensor& kept, const Tensor& grad_y);

}  // namespace burnish::ops
