#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/kernels/quantized.h"

namespace burnish::kernels {

/// One device's kernels. A GPU's table lacks GEMM, FP8 and attention, which come from its vendor,
/// and all from `gate` on.
struct KernelTable {
  const char* name = nullptr;
  bool supports_f16 = false;
  void (*gemm)(const GemmArgs&) = nullptr;
  void (*column_sum)(const ColumnSumArgs&) = nullptr;
  void (*norm)(const NormArgs&) = nullptr;
  void (*norm_grad)(const NormGradArgs&) = nullptr;
  void (*rope)(const RopeArgs&) = nullptr;
  void (*activation)(const ActivationArgs&) = nullptr;
  void (*dropout)(const DropoutArgs&) = nullptr;
  void (*cross_entropy)(const CrossEntropyArgs&) = nullptr;
  void (*divergence)(const DivergenceArgs&) = nullptr;
  void (*attention)(const AttentionArgs&) = nullptr;
  void (*attention_grad)(const AttentionGradArgs&) = nullptr;
  void (*attention_decode)(const AttentionArgs&) = nullptr;  // no dropout or log-sum-exp
  void (*adamw)(const AdamWArgs&) = nullptr;
  void (*sum_of_squares)(const SumOfSquaresArgs&) = nullptr;
  void (*stochastic_add)(const StochasticAddArgs&) = nullptr;
  void (*quantize_moment)(const QuantizeMomentArgs&) = nullptr;
  void (*dequantize_moment)(const QuantizeMomentArgs&) = nullptr;
  void (*dequantize_weights)(const QuantizeArgs&) = nullptr;
  void (*fp8_round)(const Fp8RoundArgs&) = nullptr;
  void (*gate)(const GateArgs&) = nullptr;
  void (*sum_rows)(const SumRowsArgs&) = nullptr;
  void (*causal_conv1d)(const CausalConv1dArgs&) = nullptr;
  void (*scan)(const ScanArgs&) = nullptr;
  void (*scan_grad)(const ScanGradArgs&) = nullptr;
  void (*sparse_attention)(const SparseAttentionArgs&) = nullptr;
  void (*quantize_weights)(const QuantizeArgs&) = nullptr;
  void (*fake_quant)(const FakeQuantArgs&) = nullptr;
};

}  // namespace burnish::kernels
