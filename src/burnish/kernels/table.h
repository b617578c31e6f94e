#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/kernels/quantized.h"

// The list of kernels, as X(name, argument struct). It generates KernelTable's fields, and each
// backend's declarations and table.
#define BURNISH_CPU_AND_CUDA_KERNELS(X)    \
  X(column_sum, ColumnSumArgs)             \
  X(norm, NormArgs)                        \
  X(norm_grad, NormGradArgs)               \
  X(rope, RopeArgs)                        \
  X(activation, ActivationArgs)            \
  X(dropout, DropoutArgs)                  \
  X(cross_entropy, CrossEntropyArgs)       \
  X(divergence, DivergenceArgs)            \
  X(adamw, AdamWArgs)                      \
  X(sum_of_squares, SumOfSquaresArgs)      \
  X(stochastic_add, StochasticAddArgs)     \
  X(quantize_moment, QuantizeMomentArgs)   \
  X(dequantize_moment, QuantizeMomentArgs) \
  X(dequantize_weights, QuantizeArgs)

// On a GPU, GEMM, FP8 and dense attention come from the vendor, and the rest fall back.
#define BURNISH_CPU_ONLY_KERNELS(X)        \
  X(gemm, GemmArgs)                        \
  X(attention, AttentionArgs)              \
  X(attention_grad, AttentionGradArgs)     \
  X(attention_decode, AttentionArgs)       \
  X(fp8_round, Fp8RoundArgs)               \
  X(gate, GateArgs)                        \
  X(sum_rows, SumRowsArgs)                 \
  X(causal_conv1d, CausalConv1dArgs)       \
  X(scan, ScanArgs)                        \
  X(scan_grad, ScanGradArgs)               \
  X(sparse_attention, SparseAttentionArgs) \
  X(quantize_weights, QuantizeArgs)        \
  X(fake_quant, FakeQuantArgs)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names, not expressions
#define BURNISH_DECLARE_KERNEL(name, Args) void name(const Args& args);
#define BURNISH_KERNEL_FIELD(name, Args) void (*name)(const Args&) = nullptr;
#define BURNISH_KERNEL_ENTRY(name, Args) .name = name,
// NOLINTEND(bugprone-macro-parentheses)

namespace burnish::kernels {

/// One backend's kernels. Those that it lacks are null.
struct KernelTable {
  const char* name = nullptr;
  BURNISH_CPU_AND_CUDA_KERNELS(BURNISH_KERNEL_FIELD)
  BURNISH_CPU_ONLY_KERNELS(BURNISH_KERNEL_FIELD)
};

}  // namespace burnish::kernels
