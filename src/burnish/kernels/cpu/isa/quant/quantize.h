#pragma once

// Turns codes into values, in registers.

#include "burnish/kernels/cpu/isa/gemm/microkernel.h"

namespace burnish::kernels::cpu::BURNISH_ISA {

constexpr int kRunVectors = kPackedRun / kLanes;

BURNISH_INLINE float scale_of(const QuantizedView& codes, int64_t row, int64_t block) {
  const int64_t place = row * codes.blocks_per_row + block;
  if (codes.groups == nullptr) return static_cast<const float*>(codes.scales)[place];
  const float* own = codes.groups + row * codes.group_stride;
  const auto group = static_cast<uint64_t>(static_cast<int64_t>(own[kPhase]) + block) / kScaleGroup;
  float part = codes.scale_codebook[static_cast<const uint8_t*>(codes.scales)[place]] *
               own[kFactors + group];
  pin(part);  // or a fused multiply-add would round otherwise than the twin
  return part + own[kOffset];
}

/// Reads one block's codes as values with the precision of T. For 4 bits, the levels are scaled and
/// rounded once, and a value is then a look-up.
template <int kBits, class T>
class BlockReader {
 public:
  static constexpr int64_t kRunBytes = kPackedRun * kBits / 8;

  BURNISH_INLINE void start(const float* levels, float scale) {
    if constexpr (kBits == 8) {
      table_[0] = splat(scale);
    } else {
      BURNISH_UNROLLED_FOR (int64_t part = 0; part < kCodebookSize / kLanes; ++part)
        table_[part] = rounded_to<T>(load(levels + part * kLanes) * scale);
    }
  }

  /// One of the kRunVectors vectors of a run.
  BURNISH_INLINE Floats read(const uint8_t* run, int64_t vector) const {
    const int64_t first = vector * kLanes;
    if constexpr (kBits == 8) {
      return rounded_to<T>(__builtin_convertvector(load_bytes(run + first), Floats) * table_[0]);
    } else {
      const Ints both = load_bytes(run + first % kRunBytes);
      return look_up(table_, first < kRunBytes ? both : both >> 4);
    }
  }

 private:
  Floats table_[kCodebookSize / kLanes];
};

/// Calls `body` with a reader for these codes and this precision.
template <class Body>
BURNISH_INLINE void with_reader(const QuantizedView& codes, Dtype dtype, const Body& body) {
  with_type(dtype, [&]<class T>(T) {
    if (codes.codebook == nullptr) {
      body(BlockReader<8, T>{});
    } else {
      body(BlockReader<4, T>{});
    }
  });
}

/// A part of a coded matrix, as the right operand of a product in `dtype`.
struct CodedSource {
  const QuantizedView* codes = nullptr;
  Dtype dtype = Dtype::kF32;
  bool depth_major = false;
  int64_t row = 0;
  int64_t rows = 0;
  int64_t column = 0;
  int64_t columns = 0;

  /// Its codes, for a LineWalk.
  [[nodiscard]] Source stored() const {
    const int64_t per_word = codes->codebook == nullptr ? 4 : 8;
    return {from({codes->data, Dtype::kF32, codes->stride / 4}, row, column / per_word), false,
            rows, divide_up(columns, per_word)};
  }
};

void pack(const CodedSource& source, Columns to);

}  // namespace burnish::kernels::cpu::BURNISH_ISA
