#pragma once

#include "burnish/kernels/cpu/isa/gemm/microkernel.h"

namespace burnish::kernels::cpu::BURNISH_ISA {

template <class T>
constexpr bool kInPairs = kNativeBf16 && sizeof(T) == 2;
template <class T>
constexpr int64_t kPerUnit = kInPairs<T> ? 2 : 1;

/// A vector of units, from `count` elements that are contiguous along the depth.
template <class T>
BURNISH_INLINE Words units_along(const T* from, int64_t count) {
  if constexpr (kInPairs<T>) {
    if (count >= 2 * int64_t{kLanes}) [[likely]] {
      return load_words(from);
    }
    Words units = load_words(from, count / 2);
    if (count % 2 != 0) units[count / 2] = from[count - 1].bits;
    return units;
  } else {
    return bits_as<Words>(load(from, count));
  }
}

/// One unit for each of `count` adjacent elements, where the depth is strided over `rows` rows.
template <class T>
BURNISH_INLINE Words units_across(const T* from, int64_t stride, int64_t rows, int64_t count) {
  if constexpr (kInPairs<T>) {
    const Words low = load_halves(from, count);
    return rows > 1 ? low | (load_halves(from + stride, count) << 16) : low;
  } else {
    return bits_as<Words>(load(from, count));
  }
}

}  // namespace burnish::kernels::cpu::BURNISH_ISA
