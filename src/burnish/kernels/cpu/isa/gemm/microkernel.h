#pragma once

// The inner matrix product that GEMM and attention share, and the packing of its operands.
//
// Operands are held in 32-bit units along the summed dimension, the depth. A unit is two adjacent
// bf16 values where the CPU multiplies those, and otherwise one float.

#include "burnish/kernels/cpu/isa/common.h"

namespace burnish::kernels::cpu::BURNISH_ISA {

using Unit [[gnu::may_alias, gnu::aligned(2)]] = uint32_t;

/// The tile of sums that stays in registers. Its width is that of a panel.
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

/// An operand as it is stored: `count` rows of the left operand, or columns of the right.
struct Source {
  Matrix matrix;
  bool depth_major = false;  // stored as [depth, count], as against [count, depth]
  int64_t count = 0;
  int64_t depth = 0;

  [[nodiscard]] Source part(int64_t first, int64_t size, int64_t first_depth,
                            int64_t part_depth) const {
    return {depth_major ? from(matrix, first_depth, first) : from(matrix, first, first_depth),
            depth_major, size, part_depth};
  }
};

/// The left operand: unit u of row i is at data[i * stride + u].
struct Rows {
  Unit* data = nullptr;
  int64_t stride = 0;
};

/// The right operand: unit u of column j is at
/// data[j / kPanel * panel_stride + u * stride + j % kPanel].
struct Columns {
  Unit* data = nullptr;
  int64_t stride = kPanel;
  int64_t panel_stride = kPanel;
};

BURNISH_INLINE Unit* address(const Columns& to, int64_t unit, int64_t column) {
  return to.data + column / kPanel * to.panel_stride + unit * to.stride + column % kPanel;
}

/// Both write whole vectors, padded with zeros.
void pack(const Source& source, Rows to);
void pack(const Source& source, Columns to);

/// Goes through the cache lines of some rows, which a product asks for while it keeps the core
/// busy.
class LineWalk {
 public:
  LineWalk() = default;
  LineWalk(const void* first, int64_t rows, int64_t row_bytes, int64_t stride_bytes)
      : row_(static_cast<const char*>(first)),
        rows_(row_bytes == stride_bytes ? min(rows, 1) : rows),
        row_lines_(divide_up(row_bytes == stride_bytes ? rows * row_bytes : row_bytes, kCacheLine)),
        stride_(stride_bytes) {}
  explicit LineWalk(const Source& source)
      : LineWalk(source.matrix.data, source.depth_major ? source.depth : source.count,
                 (source.depth_major ? source.count : source.depth) * size_of(source.matrix.dtype),
                 source.matrix.stride * size_of(source.matrix.dtype)) {}

  [[nodiscard]] int64_t lines() const { return rows_ * row_lines_; }
  [[nodiscard]] bool any() const { return rows_ > 0; }

  struct Run {
    const char* first;
    int64_t lines;
  };
  /// The next lines that lie side by side.
  BURNISH_INLINE Run take(int64_t most) {
    const Run run{row_ + taken_ * kCacheLine, min(most, row_lines_ - taken_)};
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
struct Product {
  bool pairs = false;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t units = 0;
  Rows a;
  Columns b;
  Matrix c;
  Matrix addend;  // optional, and may be c
  const float* bias = nullptr;
  float alpha = 1;
  bool panel_by_panel = false;  // a is the operand that fits the cache, as against b
  bool cold = false;            // c, and the other operand, may be far from the core
  LineWalk upcoming;
};

void multiply(const Product& product);

}  // namespace burnish::kernels::cpu::BURNISH_ISA
