#include "burnish/kernels/cpu/kernels.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <vector>

#include "burnish/kernels/cpu/threads.h"

namespace burnish::kernels::cpu {

// Each is defined by one build of isa/table.cpp.
namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}

std::span<const Kernels* const> available() {
  static const std::vector<const Kernels*> builds = [] {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 =
        has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (has_avx512 && __builtin_cpu_supports("avx512bf16")) found.push_back(&avx512_bf16::kKernels);
    if (has_avx512) found.push_back(&avx512::kKernels);
    if (has_avx2) found.push_back(&avx2::kKernels);
#endif
    found.push_back(&portable::kKernels);
    return found;
  }();
  return builds;
}

double matmul_peak(const Kernels& kernels, Dtype dtype) {
  constexpr int kRepeats = 9;
  constexpr int64_t kRounds = 10'000'000;
  std::vector<double> operations(thread_count());
  double best = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    for_each_task(thread_count(),
                  [&](int64_t task) { operations[task] = kernels.peak_loop(dtype, kRounds); });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, std::reduce(operations.begin(), operations.end()) / time.count());
  }
  return best;
}

}  // namespace burnish::kernels::cpu
