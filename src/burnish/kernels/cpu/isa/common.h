#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/kernels/cpu/isa/simd.h"
#include "burnish/kernels/cpu/threads.h"
#include "burnish/kernels/quantized.h"

namespace burnish::kernels::cpu::BURNISH_ISA {

void gemm(const GemmArgs& args);
void gemm_few_rows(const GemmArgs& args);
void column_sum(const ColumnSumArgs& args);
void norm(const NormArgs& args);
void norm_grad(const NormGradArgs& args);
void rope(const RopeArgs& args);
void activation(const ActivationArgs& args);
void dropout(const DropoutArgs& args);
void cross_entropy(const CrossEntropyArgs& args);
void attention(const AttentionArgs& args);
void attention_grad(const AttentionGradArgs& args);
void attention_decode(const AttentionArgs& args);
void divergence(const DivergenceArgs& args);
void adamw(const AdamWArgs& args);
void sum_of_squares(const SumOfSquaresArgs& args);
void stochastic_add(const StochasticAddArgs& args);
void quantize_moment(const QuantizeMomentArgs& args);
void dequantize_moment(const QuantizeMomentArgs& args);
void fp8_round(const Fp8RoundArgs& args);
void gate(const GateArgs& args);
void sum_rows(const SumRowsArgs& args);
void causal_conv1d(const CausalConv1dArgs& args);
void scan(const ScanArgs& args);
void scan_grad(const ScanGradArgs& args);
void sparse_attention(const SparseAttentionArgs& args);
void quantize_weights(const QuantizeArgs& args);
void dequantize_weights(const QuantizeArgs& args);
void fake_quant(const FakeQuantArgs& args);
double spin(Dtype dtype, int64_t rounds);

constexpr float kInfinity = __builtin_inff();
constexpr int64_t kCacheLine = 64;

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::kF32 ? 4 : 2; }

/// Rows in a task of a row-wise kernel: enough work to hide the cost of taking it.
constexpr int64_t rows_per_task(int64_t width) { return divide_up(32768, max(width, 1)); }

template <class T>
BURNISH_INLINE T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

/// The part of a matrix from an element on. One that is not given stays so.
BURNISH_INLINE Matrix from(Matrix matrix, int64_t row, int64_t column) {
  if (matrix.data == nullptr) return matrix;
  matrix.data =
      static_cast<char*>(matrix.data) + (row * matrix.stride + column) * size_of(matrix.dtype);
  return matrix;
}

/// Asks for the place below an element of a matrix, if that is given. The core's own prefetcher
/// falls behind on a kernel that walks several rows at once.
template <class T>
BURNISH_INLINE void prefetch_below(const Matrix& matrix, const T* row, int64_t column) {
  if (row != nullptr) __builtin_prefetch(row + matrix.stride + column);
}

/// Calls `body` with a value of the element type.
template <class Body>
BURNISH_INLINE void with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kF32) {
    body(float{});
  } else {
    body(Bf16{});
  }
}

/// Calls `body(index, count)` for each vector of [0, size). All but the last have a constant count.
template <class Body>
BURNISH_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, int64_t{kLanes});
  if (index < size) body(index, size - index);
}

/// Replaces the lanes from `count` on.
BURNISH_INLINE Floats fill_tail(Floats x, int64_t count, float value) {
  return count >= kLanes ? x : (lane_numbers() < static_cast<int32_t>(count) ? x : splat(value));
}

BURNISH_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

template <class T>
float largest(const T* x, int64_t count) {
  Floats best = splat(-kInfinity);
  for_each_vector(count, [&](int64_t i, int64_t n) {
    best = max(best, fill_tail(load(x + i, n), n, -kInfinity));
  });
  float result = best[0];
  for (int lane = 1; lane < kLanes; ++lane) result = best[lane] > result ? best[lane] : result;
  return result;
}

BURNISH_INLINE Floats magnitude(Floats x) {
  return bits_as<Floats>(bits_as<Words>(x) & 0x7fffffffU);
}

/// Takes magnitudes. They are compared by their bits, so NaN is the largest.
BURNISH_INLINE Floats larger_size(Floats a, Floats b) {
  const auto left = bits_as<Ints>(a);
  const auto right = bits_as<Ints>(b);
  return bits_as<Floats>(left > right ? left : right);
}

/// The largest of some magnitudes, in every lane.
BURNISH_INLINE Floats largest_size(Floats sizes) {
  return join_lanes(sizes, [](Floats a, Floats b) { return larger_size(a, b); });
}

template <class T>
BURNISH_INLINE Floats largest_size(const T* x, int64_t count) {
  Floats sizes{};
  for_each_vector(
      count, [&](int64_t i, int64_t n) { sizes = larger_size(sizes, magnitude(load(x + i, n))); });
  return largest_size(sizes);
}

/// Ties go to even. Takes sizes up to 2^22.
BURNISH_INLINE Floats nearest_whole(Floats x) { return x + 0x1.8p23F - 0x1.8p23F; }

/// What a store as T would keep, for sizes up to 2^111. This is Veltkamp's splitting.
template <class T>
BURNISH_INLINE Floats rounded_to(Floats x) {
  if constexpr (sizeof(T) == 4) return x;
  pin(x);  // so that the product which made it is not fused into the sums
  const Floats large = x * 0x1p16F + x;
  return large - (large - x);
}

/// Lane i of the result is the sum of the lanes of sums[i].
BURNISH_INLINE Floats sum_each(Floats (&sums)[kLanes]) {
  BURNISH_UNROLLED_FOR (int round = 1; round <= kHalvings; ++round) {
    const int half = kLanes >> round;
    BURNISH_UNROLLED_FOR (int i = 0; i < kLanes / 2; ++i) {
      if (i >= half) continue;
      exchange(sums[i], sums[i + half], half);
      sums[i] += sums[i + half];
    }
  }
  return sums[0];
}

/// Within 3 units in the last place. It is exactly 0 below -87, stays finite, and passes NaN on.
BURNISH_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 12582912.0F + 127;  // 1.5 * 2^23, and the exponent's bias
  const Floats bounded = x > 88.0F ? splat(88.0F) : x;
  const Floats shifted = bounded * 1.44269504F + kRounder;
  const Floats power = shifted - kRounder;
  const Floats r = (bounded - power * 0.693359375F) + power * 2.12194440e-4F;
  Floats series = r * 0.00831250802F + 0.0418902736F;  // fitted for the least relative error
  series = series * r + 0.166671151F;
  series = series * r + 0.499992307F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  return x < -87.0F ? Floats{} : series * bits_as<Floats>(bits_as<Words>(shifted) << 23);
}

BURNISH_INLINE Floats logistic(Floats x) { return 1.0F / (1.0F + exp(-x)); }

/// limit * tanh(x / limit)
BURNISH_INLINE Floats soft_capped(Floats x, float limit) {
  return (logistic(x * (2 / limit)) * 2.0F - 1.0F) * limit;
}

/// A 32-bit mixer, for one word or a vector of them. ops/noise.cpp has its twin.
template <class T>
BURNISH_INLINE T mix(T x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

/// Random words, given a seed and the places that they are for.
BURNISH_INLINE Words noise_at(Words seed, Words places) { return mix(seed + places * 0x9e3779b9U); }

/// Dropout's factor, given the mixed token key and site, and the column.
BURNISH_INLINE Floats keep_factor(const DropoutSeeds& noise, Words seed, Words column) {
  return noise_at(seed, column) >= noise.threshold ? splat(noise.keep_scale) : Floats{};
}

}  // namespace burnish::kernels::cpu::BURNISH_ISA
