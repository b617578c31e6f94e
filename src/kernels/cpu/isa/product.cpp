#include "burnish/kernels/cpu/isa/product.h"

namespace burnish::kernels::cpu::BURNISH_ISA {
namespace {

/// A small tile's step is too short to hide the loop, or the wait for the right operand.
constexpr int kStepsAtOnce = kTileVectors == 2 ? 4 : 1;
constexpr int64_t kLineUnits = kCacheLine / 4;
constexpr int kStepsPerLine = 4;

/// Cache lines that a tile asks for between its steps. Asked for all at once, they stall the core.
class Wanted {
 public:
  BURNISH_INLINE void add(const void* line) {
    if (count_ == kCapacity) return __builtin_prefetch(line, 0, 2);
    lines_[count_++] = line;
  }
  BURNISH_INLINE void clear() { count_ = 0; }
  [[nodiscard]] BURNISH_INLINE int count() const { return count_; }
  BURNISH_INLINE void fetch(int index) const { __builtin_prefetch(lines_[index], 0, 2); }

 private:
  static constexpr int kCapacity = 128;
  const void* lines_[kCapacity];
  int count_ = 0;
};

template <class T, int kRows, int kVectors>
BURNISH_INLINE void add_from(Floats (&sums)[kRows][kVectors], const Matrix& matrix, int64_t last) {
  BURNISH_UNROLLED_FOR (int i = 0; i < kRows; ++i) {
    BURNISH_UNROLLED_FOR (int64_t j = 0; j < kVectors; ++j) {
      sums[i][j] += load(row_of<T>(matrix, i) + j * kLanes, j + 1 < kVectors ? kLanes : last);
    }
  }
}

template <class T, int kRows, int kVectors>
BURNISH_INLINE void store_to(Floats (&sums)[kRows][kVectors], const Matrix& matrix, int64_t last) {
  BURNISH_UNROLLED_FOR (int i = 0; i < kRows; ++i) {
    BURNISH_UNROLLED_FOR (int64_t j = 0; j < kVectors; ++j) {
      store(row_of<T>(matrix, i) + j * kLanes, sums[i][j], j + 1 < kVectors ? kLanes : last);
    }
  }
}

template <bool kPairs, int kRows, int kVectors>
void multiply_tile(const Product& p, int64_t row, int64_t column, const Wanted& wanted) {
  const int64_t a_stride = p.a.stride;
  const int64_t b_stride = p.b.stride;
  const Unit* a = p.a.data + row * a_stride;
  const Unit* b = p.b.data + column / kPanel * p.b.panel_stride;
  Floats sums[kRows][kVectors] = {};
  const Unit* const end = a + p.units;
  const auto step = [&]() __attribute__((always_inline)) {
    if constexpr (kStepsAtOnce > 1) __builtin_prefetch(b + 12 * b_stride);
    Words right[kVectors];
    BURNISH_UNROLLED_FOR (int64_t j = 0; j < kVectors; ++j) right[j] = load_words(b + j * kLanes);
    BURNISH_UNROLLED_FOR (int i = 0; i < kRows; ++i) {
      const Words left = Words{} + a[i * a_stride];
      BURNISH_UNROLLED_FOR (int j = 0; j < kVectors; ++j) {
        sums[i][j] = multiply_add<kPairs>(sums[i][j], left, right[j]);
      }
    }
    ++a;
    b += b_stride;
  };
  int line = 0;
  for (; line < wanted.count() && end - a >= kStepsPerLine; ++line) {
    wanted.fetch(line);
    BURNISH_UNROLLED_FOR (int i = 0; i < kStepsPerLine; ++i) step();
  }
#pragma GCC unroll kStepsAtOnce
  while (a != end) step();
  for (; line < wanted.count(); ++line) wanted.fetch(line);

  const int64_t last = p.columns - column - int64_t{kVectors - 1} * kLanes;
  if (p.alpha != 1) {
    BURNISH_UNROLLED_FOR (int i = 0; i < kRows; ++i) {
      BURNISH_UNROLLED_FOR (int j = 0; j < kVectors; ++j) sums[i][j] *= p.alpha;
    }
  }
  if (p.bias != nullptr) {
    add_from<float>(sums, {const_cast<float*>(p.bias + column), Dtype::kF32, 0}, last);
  }
  if (p.addend.data != nullptr) {
    if (p.addend.dtype == Dtype::kF32) {
      add_from<float>(sums, from(p.addend, row, column), last);
    } else {
      add_from<Bf16>(sums, from(p.addend, row, column), last);
    }
  }
  if (p.c.dtype == Dtype::kF32) {
    store_to<float>(sums, from(p.c, row, column), last);
  } else {
    store_to<Bf16>(sums, from(p.c, row, column), last);
  }
}

/// Picks the tile that fits what is left of the product.
template <bool kPairs, int kRows = kTileRows, int kVectors = kTileVectors>
BURNISH_INLINE void multiply_any_tile(const Product& p, int64_t row, int64_t column,
                                      const Wanted& wanted) {
  if constexpr (kRows > 1) {
    if (p.rows - row < kRows)
      return multiply_any_tile<kPairs, kRows - 1, kVectors>(p, row, column, wanted);
  }
  if constexpr (kVectors > 1) {
    if (p.columns - column <= int64_t{kVectors - 1} * kLanes) {
      return multiply_any_tile<kPairs, kRows, kVectors - 1>(p, row, column, wanted);
    }
  }
  multiply_tile<kPairs, kRows, kVectors>(p, row, column, wanted);
}

/// The tile's sums take long enough for its part of c to arrive from memory.
BURNISH_INLINE void want_result(const Product& p, int64_t row, int64_t column, Wanted& wanted) {
  const int64_t bytes = min(kPanel, p.columns - column) * size_of(p.c.dtype);
  for (int64_t i = row; i < min(row + kTileRows, p.rows); ++i) {
    const auto* start = static_cast<const char*>(from(p.c, i, column).data);
    for (int64_t at = 0; at < bytes; at += kCacheLine) wanted.add(start + at);
  }
}

/// The operand that streams past would keep the first tile of each sweep waiting. So each tile asks
/// for its share of what the next sweep reads.
BURNISH_INLINE void want_next_sweep(const Product& p, int64_t row, int64_t column, int64_t share,
                                    Wanted& wanted) {
  const int64_t first = (p.panel_by_panel ? row / kTileRows : column / kPanel) * share;
  const int64_t end = min(first + share, p.units);
  if (!p.panel_by_panel) {
    for (int64_t i = row + kTileRows; i < min(row + 2 * int64_t{kTileRows}, p.rows); ++i) {
      for (int64_t unit = first; unit < end; unit += kLineUnits)
        wanted.add(p.a.data + i * p.a.stride + unit);
    }
  } else if (column + kPanel < p.columns) {
    const Unit* next = address(p.b, first, column + kPanel);
    for (int64_t unit = first; unit < end; ++unit, next += p.b.stride) {
      for (int64_t at = 0; at < kPanel; at += kLineUnits) wanted.add(next + at);
    }
  }
}

template <bool kPairs>
void multiply_tiles(const Product& p) {
  LineWalk upcoming = p.upcoming;
  const int64_t down = divide_up(p.rows, kTileRows);
  const int64_t across = divide_up(p.columns, kPanel);
  const int64_t tiles = down * across;
  const int64_t lines_per_tile = divide_up(upcoming.lines(), max(tiles, 1));
  const int64_t share = p.panel_by_panel ? divide_up(p.units, max(down, 1))
                                         : round_up(divide_up(p.units, max(across, 1)), kLineUnits);
  Wanted wanted;
  int64_t row = 0;
  int64_t column = 0;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    wanted.clear();
    if (p.cold) {
      want_result(p, row, column, wanted);
      want_next_sweep(p, row, column, share, wanted);
    }
    for (int64_t line = 0; line < lines_per_tile && upcoming.any(); ++line)
      wanted.add(upcoming.take());
    multiply_any_tile<kPairs>(p, row, column, wanted);
    if (p.panel_by_panel) {
      row = row + kTileRows < p.rows ? row + kTileRows : 0;
      if (row == 0) column += kPanel;
    } else {
      column = column + kPanel < p.columns ? column + kPanel : 0;
      if (column == 0) row += kTileRows;
    }
  }
}

template <bool kPairs>
double spin_registers(int64_t rounds) {
  constexpr int kSums = kTileRows * kTileVectors;
  Floats sums[kSums] = {};
  Words a{};
  Words b{};
  BURNISH_UNROLLED_FOR (Floats& sum : sums) pin(sum);
  for (int64_t round = 0; round < rounds; ++round) {
    BURNISH_UNROLLED_FOR (Floats& sum : sums) {
      pin(a);
      sum = multiply_add<kPairs>(sum, a, b);
      pin(b);
    }
  }
  BURNISH_UNROLLED_FOR (Floats& sum : sums) pin(sum);
  return static_cast<double>(rounds) * kSums * kLanes * (kPairs ? 4 : 2);
}

}  // namespace

void multiply(const Product& product) {
  if (product.pairs) {
    multiply_tiles<kNativeBf16>(product);
  } else {
    multiply_tiles<false>(product);
  }
}

double spin(Dtype dtype, int64_t rounds) {
  return in_pairs(dtype) ? spin_registers<kNativeBf16>(rounds) : spin_registers<false>(rounds);
}

}  // namespace burnish::kernels::cpu::BURNISH_ISA
