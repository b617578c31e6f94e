#pragma once

// The matmul microkernel that GEMM and attention share, and the packing of its operands.
//
// Operands are packed in 32-bit units along the reduction dimension, the depth. A unit is a pair of
// bf16 values on a CPU with bf16 dot products, and otherwise one float.

#include "burnish/kernels/cpu/isa/common.h"

namespace burnish::kernels::cpu::BURNISH_ISA {

using Unit [[gnu::may_alias, gnu::aligned(2)]] = uint32_t;

/// The register tile of accumulators. It spans the columns of one panel.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int64_t kPanel = int64_t{kTileVectors} * kLanes;

constexpr bool in_pairs(Dtype dtype) { return kNativeBf16 && dtype == Dtype::kBf16; }
constexpr int64_t units_in(int64_t depth, Dtype dtype) {
  return in_pairs(dtype) ? divide_up(depth, 2) : depth;
}

/// A row stride of at least `units` that is an odd number of cache lines, so that successive rows
/// fall in different cache sets.
constexpr int64_t padded_stride(int64_t units) { return (divide_up(units, 16) | 1) * 16; }

/// An unpacked operand: `count` rows of the left operand, or columns of the right.
struct PackSource {
  Matrix matrix;
  bool depth_major = false;  // stored as [depth, count] instead of [count, depth]
  int64_t count = 0;
  int64_t depth = 0;

  [[nodiscard]] PackSource part(int64_t first, int64_t size, int64_t first_depth,
                                int64_t part_depth) const {
    return {depth_major ? from(matrix, first_depth, first) : from(matrix, first, first_depth),
            depth_major, size, part_depth};
  }
};

/// The left operand: unit u of row i is at data[i * stride + u].
struct PackedLhs {
  Unit* data = nullptr;
  int64_t stride = 0;
};

/// The right operand: unit u of column j is at
/// data[j / kPanel * panel_stride + u * stride + j % kPanel].
struct PackedRhs {
  Unit* data = nullptr;
  int64_t stride = kPanel;
  int64_t panel_stride = kPanel;
};

BURNISH_INLINE Unit* address(const PackedRhs& to, int64_t unit, int64_t column) {
  return to.data + column / kPanel * to.panel_stride + unit * to.stride + column % kPanel;
}

/// Both write whole vectors, padded with zeros.
void pack(const PackSource& source, PackedLhs to);
void pack(const PackSource& source, PackedRhs to);

/// Iterates over the cache lines of some rows, which the microkernel prefetches while it computes.
class PrefetchCursor {
 public:
  PrefetchCursor() = default;
  PrefetchCursor(const void* first, int64_t rows, int64_t row_bytes, int64_t stride_bytes)
      : row_(static_cast<const char*>(first)),
        rows_(row_bytes == stride_bytes ? min(rows, 1) : rows),
        row_lines_(divide_up(row_bytes == stride_bytes ? rows * row_bytes : row_bytes, kCacheLine)),
        stride_(stride_bytes) {}
  explicit PrefetchCursor(const PackSource& source)
      : PrefetchCursor(
            source.matrix.data, source.depth_major ? source.depth : source.count,
            (source.depth_major ? source.count : source.depth) * size_of(source.matrix.dtype),
            source.matrix.stride * size_of(source.matrix.dtype)) {}

  [[nodiscard]] int64_t lines() const { return rows_ * row_lines_; }
  [[nodiscard]] bool any() const { return rows_ > 0; }

  struct Run {
    const char* first;
    int64_t lines;
  };
  /// The next contiguous lines.
  BURNISH_INLINE Run take(int64_t limit) {
    const Run run{row_ + taken_ * kCacheLine, min(limit, row_lines_ - taken_)};
    taken_ += run.lines;
    if (taken_ < row_lines_) return run;
    taken_ = 0;
    row_ += stride_;
    --rows_;
    return run;
  }

 private:
  const char* row_ = nullptr;
  int64_t rows_ = 0;
  int64_t row_lines_ = 0;
  int64_t stride_ = 0;
  int64_t taken_ = 0;  // of this row
};

/// c[rows, columns] = alpha * a b + bias + addend, on the calling thread.
struct Matmul {
  bool pairs = false;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t units = 0;
  PackedLhs a;
  PackedRhs b;
  Matrix c;
  Matrix addend;  // optional; may alias c
  const float* bias = nullptr;
  float alpha = 1;
  bool panel_by_panel = false;  // loop order: a stays in cache, instead of b
  bool cold = false;            // c and the streamed operand may be out of cache, so prefetch them
  PrefetchCursor upcoming;
};

void multiply(const Matmul& product);

}  // namespace burnish::kernels::cpu::BURNISH_ISA
