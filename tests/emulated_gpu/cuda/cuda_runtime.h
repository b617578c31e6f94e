#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "../blocks.h"
#include "cuda_runtime_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

using burnish::emulated::blockIdx;
using burnish::emulated::dim3;
using burnish::emulated::gridDim;
using burnish::emulated::threadIdx;
using std::isnan;

/// The build traps misaligned accesses, as a GPU does.
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const bool ran =
      burnish::emulated::run_grid(config->gridDim, config->blockDim, [&] { kernel(arguments...); });
  return ran ? cudaSuccess : cudaErrorInvalidConfiguration;
}

inline void __syncthreads() { burnish::emulated::barrier(); }
inline float __shfl_xor_sync(unsigned mask, float value, int gap) {
  return burnish::emulated::shuffle_xor(mask, value, gap);
}

inline void __stwb(uint4* to, uint4 words) { *to = words; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;  // never part of a fused multiply-add
  return product;
}
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
