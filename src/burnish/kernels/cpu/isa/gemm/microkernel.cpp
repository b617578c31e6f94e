#include "burnish/kernels/cpu/isa/gemm/microkernel.h"

namespace burnish::kernels::cpu::BURNISH_ISA {
namespace {

/// A small tile's step is too short to hide the loop, or the wait for the right operand.
constexpr int kStepsAtOnce = kTileVectors == 2 ? 4 : 1;
constexpr int kStepsPerLine = 4;

/// Cache lines that a tile asks for between its steps. Asked for all at once, they stall the core.
class Wanted {
 public:
  BURNISH_INLINE void take(LineWalk& walk, int64_t most) {
    while (most > 0 && walk.any()) {
      const LineWalk::Run run = walk.take(min(most, kAtOnce));
      most -= run.lines;
      if (count_ > kCapacity) {
        for (int64_t i = 0; i < run.lines; ++i)
          __builtin_prefetch(run.first + i * kCacheLine, 0, 2);
        continue;
      }
      const Addresses lines =
          reinterpret_cast<intptr_t>(run.first) + Addresses{0, 1, 2, 3, 4, 5, 6, 7} * kCacheLine;
      __builtin_memcpy(static_cast<void*>(lines_ + count_), &lines, sizeof lines);
      count_ += static_cast<int>(run.lines);
    }
  }
  BURNISH_INLINE void clear() { count_ = 0; }
  [[nodiscard]] BURNISH_INLINE int count() const { return count_; }
  BURNISH_INLINE void fetch(int index) const { __builtin_prefetch(lines_[index], 0, 2); }

 private:
  static constexpr int kCapacity = 128;
  static constexpr int kAtOnce = 8;
  using Addresses = intptr_t __attribute__((vector_size(kAtOnce * sizeof(intptr_t))));
  const void* lines_[kCapacity + kAtOnce];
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
BURNISH_INLINE LineWalk result_of(const Product& p, int64_t row, int64_t column) {
  const int64_t bytes = size_of(p.c.dtype);
  return {from(p.c, row, column).data, min(kTileRows, p.rows - row),
          min(kPanel, p.columns - column) * bytes, p.c.stride * bytes};
}

/// The operand that streams past would keep the first tile of each sweep waiting. So the tiles of
/// the sweep before ask for it.
BURNISH_INLINE LineWalk streamed_by(const Product& p, int64_t sweep) {
  constexpr int64_t kBytes = sizeof(Unit);
  if (p.panel_by_panel)
    return {address(p.b, 0, sweep * kPanel), p.units, kPanel * kBytes, p.b.stride * kBytes};
  const int64_t row = sweep * kTileRows;
  return {p.a.data + row * p.a.stride, min(kTileRows, p.rows - row), p.units * kBytes,
          p.a.stride * kBytes};
}

template <bool kPairs>
void multiply_tiles(const Product& p) {
  const int64_t down = divide_up(p.rows, kTileRows);
  const int64_t across = divide_up(p.columns, kPanel);
  if (down == 0 || across == 0) return;
  const int64_t sweeps = p.panel_by_panel ? across : down;
  const int64_t tiles = p.panel_by_panel ? down : across;
  LineWalk upcoming = p.upcoming;
  const int64_t upcoming_share = divide_up(upcoming.lines(), sweeps * tiles);
  Wanted wanted;
  for (int64_t sweep = 0; sweep < sweeps; ++sweep) {
    LineWalk streamed = p.cold && sweep + 1 < sweeps ? streamed_by(p, sweep + 1) : LineWalk();
    const int64_t streamed_share = streamed.any() ? divide_up(streamed.lines(), tiles) : 0;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t row = (p.panel_by_panel ? tile : sweep) * kTileRows;
      const int64_t column = (p.panel_by_panel ? sweep : tile) * kPanel;
      wanted.clear();
      if (p.cold) {
        LineWalk result = result_of(p, row, column);
        wanted.take(result, INT64_MAX);
        wanted.take(streamed, streamed_share);
      }
      wanted.take(upcoming, upcoming_share);
      multiply_any_tile<kPairs>(p, row, column, wanted);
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
