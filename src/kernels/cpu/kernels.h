#pragma once

#include <span>
#include <string_view>

#include "burnish/kernels/arguments.h"

namespace burnish::kernels::cpu {

/// The kernels as built for one instruction set.
struct Kernels {
  const char* name;
  bool native_bf16;
  void (*gemm)(const GemmArgs&);
  void (*column_sum)(const ColumnSumArgs&);
  void (*norm)(const NormArgs&);
  void (*norm_grad)(const NormGradArgs&);
  void (*rope)(const RopeArgs&);
  void (*activation)(const ActivationArgs&);
  void (*dropout)(const DropoutArgs&);
  void (*cross_entropy)(const CrossEntropyArgs&);
  void (*attention)(const AttentionArgs&);
  void (*attention_grad)(const AttentionGradArgs&);
  void (*adamw)(const AdamWArgs&);
  double (*sum_of_squares)(const float* values, int64_t count);
  /// Multiplies in registers on the calling thread, and returns the number of operations done.
  double (*spin)(Dtype, int64_t rounds);
};

/// The builds that this CPU can run, fastest first.
std::span<const Kernels* const> available();

/// Operations a second that all threads reach together on operands held in registers.
double matmul_peak(const Kernels& kernels, Dtype dtype);

}  // namespace burnish::kernels::cpu
