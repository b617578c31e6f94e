#pragma once

#include <span>

#include "burnish/kernels/table.h"

namespace burnish::kernels::cpu {

/// The kernels as built for one instruction set.
struct Kernels {
  KernelTable table;
  bool native_bf16;
  /// Runs register-only multiply-adds on the calling thread, and returns the FLOPs done.
  double (*peak_loop)(Dtype, int64_t rounds);
};

/// The builds that this CPU can run, fastest first.
std::span<const Kernels* const> available();

/// The measured peak FLOP/s of all threads together, which is the denominator of MFU.
double matmul_peak(const Kernels& kernels, Dtype dtype);

}  // namespace burnish::kernels::cpu
