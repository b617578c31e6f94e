#pragma once

#include <span>

#include "burnish/kernels/table.h"

namespace burnish::kernels::cpu {

/// The kernels as built for one instruction set.
struct Kernels {
  KernelTable table;
  bool native_bf16;
  /// Multiplies in registers on the calling thread, and returns the number of operations done.
  double (*peak_loop)(Dtype, int64_t rounds);
};

/// The builds that this CPU can run, fastest first.
std::span<const Kernels* const> available();

/// Operations a second that all threads reach together on operands held in registers.
double matmul_peak(const Kernels& kernels, Dtype dtype);

}  // namespace burnish::kernels::cpu
