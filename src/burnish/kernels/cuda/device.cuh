#pragma once

// Device-side building blocks. A block has kBlock threads. Each thread works on packs of adjacent
// elements: kPack of them with 16-byte vectorized access, or single ones where the data is not
// aligned. The threads that cooperate on a row form a ThreadGroup. Arithmetic is fp32, and row
// offsets are 64-bit.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#include "burnish/kernels/arguments.h"

#define BURNISH_KERNEL __global__ void __launch_bounds__(kBlock)
/// May use up to 80 registers, where the compiler would rather spill than go past 64.
#define BURNISH_LARGE_KERNEL __global__ void __launch_bounds__(kBlock, 3)
#define BURNISH_DEVICE __device__ __forceinline__
/// An unrolled loop over a pack, so that its elements stay in registers.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define BURNISH_EACH(i, count) _Pragma("unroll") for (int i = 0; (i) < (count); ++(i))

namespace burnish::kernels::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr int kPack = 8;

template <class T, int kCount>
struct Pack {
  T at[kCount];

  BURNISH_DEVICE T& operator[](int i) { return at[i]; }
  BURNISH_DEVICE const T& operator[](int i) const { return at[i]; }
};

template <int kCount>
using Floats = Pack<float, kCount>;

/// The 16-byte words of a whole pack.
template <class T>
constexpr int kWords = sizeof(T) * kPack / sizeof(uint4);

template <int kCount, class T>
BURNISH_DEVICE Pack<T, kCount> load_raw(const T* from) {
  if constexpr (kCount == 1) {
    return {*from};
  } else {
    uint4 words[kWords<T>];
    BURNISH_EACH (i, kWords<T>) words[i] = reinterpret_cast<const uint4*>(from)[i];
    Pack<T, kCount> pack;
    memcpy(static_cast<void*>(&pack), words, sizeof pack);
    return pack;
  }
}

template <int kCount, class T>
BURNISH_DEVICE void store_raw(T* to, const Pack<T, kCount>& pack) {
  if constexpr (kCount == 1) {
    *to = pack[0];
  } else {
    uint4 words[kWords<T>];
    memcpy(words, &pack, sizeof pack);
    // An ordinary store, but one that the compiler cannot split.
    BURNISH_EACH (i, kWords<T>) __stwb(reinterpret_cast<uint4*>(to) + i, words[i]);
  }
}

template <int kCount, class T>
BURNISH_DEVICE Floats<kCount> load(const T* from) {
  const Pack<T, kCount> raw = load_raw<kCount>(from);
  Floats<kCount> x;
  BURNISH_EACH (i, kCount) x[i] = static_cast<float>(raw[i]);
  return x;
}

/// Returns zeros for a null row.
template <int kCount, class T>
BURNISH_DEVICE Floats<kCount> load_optional(const T* row, int column) {
  return row != nullptr ? load<kCount>(row + column) : Floats<kCount>{};
}

template <int kCount, class T>
BURNISH_DEVICE void store(T* to, const Floats<kCount>& x) {
  Pack<T, kCount> raw;
  BURNISH_EACH (i, kCount) raw[i] = static_cast<T>(x[i]);
  store_raw(to, raw);
}

/// Null for an absent matrix.
template <class T>
BURNISH_DEVICE T* row_of(const Matrix& matrix, int64_t row, int64_t column = 0) {
  T* data = static_cast<T*>(matrix.data);
  return data != nullptr ? data + row * matrix.stride + column : nullptr;
}

BURNISH_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }

/// Within 2^-22 plus the rounding of the product.
BURNISH_DEVICE float fast_exp(float x) { return exp2f(x * 1.44269504F); }
BURNISH_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

/// The same hash as on the CPU. Its reference implementation is in ops/pointwise/random_bits.cpp.
BURNISH_DEVICE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

BURNISH_DEVICE uint32_t random_bits(uint32_t seed, int64_t address) {
  return mix(seed + static_cast<uint32_t>(address) * 0x9e3779b9U);
}

/// 2^log_size adjacent threads of a block.
struct ThreadGroup {
  int log_size;

  [[nodiscard]] BURNISH_DEVICE int size() const { return 1 << log_size; }
  [[nodiscard]] BURNISH_DEVICE int rank() const {
    return static_cast<int>(threadIdx.x) & (size() - 1);
  }
  [[nodiscard]] BURNISH_DEVICE int64_t index() const { return thread_in_grid() >> log_size; }

  /// Calls `body(column)` for this thread's packs of a row. The assignment is the same on every
  /// call.
  template <int kCount, class Body>
  BURNISH_DEVICE void for_each_pack(int cols, const Body& body) const {
    for (int column = rank() * kCount; column < cols; column += size() * kCount) body(column);
  }

  /// An all-reduce within the group, in a deterministic order. Every thread of the block must call
  /// it, including those that have no row.
  template <class Combine>
  BURNISH_DEVICE float reduce(float value, const Combine& combine) const {
    for (int gap = (size() < kWarp ? size() : kWarp) / 2; gap > 0; gap /= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffff, value, gap));
    }
    if (size() <= kWarp) return value;
    __shared__ float of_warp[kBlock / kWarp];
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    const float* of_group = of_warp + (threadIdx.x - rank()) / kWarp;
    value = of_group[0];
    for (int warp = 1; warp < size() / kWarp; ++warp) value = combine(value, of_group[warp]);
    __syncthreads();  // before the next call writes
    return value;
  }

  [[nodiscard]] BURNISH_DEVICE float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  [[nodiscard]] BURNISH_DEVICE float max_of(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }
};

BURNISH_DEVICE ThreadGroup whole_block() {
  static_assert(kBlock == 1 << 8);
  return {8};
}

}  // namespace burnish::kernels::cuda
