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

/// Goes through a source's cache lines, which a product asks for while it keeps the core busy.
class LineWalk {
 public:
  LineWalk() = default;
  explicit LineWalk(const Source& source)
      : row_(static_cast<const char*>(source.matrix.data)),
        rows_(source.depth_major ? source.depth : source.count),
        row_bytes_((source.depth_major ? source.count : source.depth) *
                   size_of(source.matrix.dtype)),
        stride_(source.matrix.stride * size_of(source.matrix.dtype)) {}

  [[nodiscard]] int64_t lines() const { return rows_ * divide_up(row_bytes_, kCacheLine); }
  [[nodiscard]] bool any() const { return rows_ > 0; }

  BURNISH_INLINE const void* take() {
    const char* line = row_ + offset_;
    offset_ += kCacheLine;
    if (offset_ < row_bytes_) return line;
    offset_ = 0;
    row_ += stride_;
    --rows_;
    return line;
  }

 private:
  const char* row_ = nullptr;
  int64_t rows_ = 0;
  int64_t row_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t offset_ = 0;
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
