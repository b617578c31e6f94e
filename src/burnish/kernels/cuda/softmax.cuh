#pragma once

// What the kernels share in which a block takes one row of logits.

#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {

/// Sums over the logits that a thread has seen, kept up as an online softmax.
struct Softmax {
  float top = -3e38F;  // finite, so that subtracting it from -inf gives no NaN
  float total = 0;     // of exp(x - top)
  float squares = 0;   // of exp(x - top)^2
  float moment = 0;    // of exp(x - top) (x - top)
  float plain = 0;     // of x

  BURNISH_DEVICE void raise_to(float new_top) {
    const float fall = fmaxf(top - new_top, -200);
    const float shrink = quick_exp(fall);
    moment = (moment + total * fall) * shrink;
    total *= shrink;
    squares *= shrink * shrink;
    top = new_top;
  }

  template <int kCount>
  BURNISH_DEVICE void add(const Floats<kCount>& x) {
    float new_top = top;
    BURNISH_EACH (i, kCount) new_top = fmaxf(new_top, x[i]);
    raise_to(new_top);
    BURNISH_EACH (i, kCount) {
      const float mass = quick_exp(x[i] - top);
      total += mass;
      squares += mass * mass;
      moment += mass * fmaxf(x[i] - top, -200);  // a logit of -inf adds nothing
      plain += x[i];
    }
  }

  BURNISH_DEVICE void join_block() {
    raise_to(whole_block().largest(top));
    total = whole_block().sum(total);
    squares = whole_block().sum(squares);
    moment = whole_block().sum(moment);
    plain = whole_block().sum(plain);
  }
};

template <int kCount>
struct Size {
  static constexpr int kValue = kCount;
};

/// Calls `body(Size, column)` for this thread's packs of a row, and its share of what is left over.
template <int kCount, class Body>
BURNISH_DEVICE void for_each_part(int width, const Body& body) {
  const int packed = width / kCount * kCount;
  whole_block().for_each_pack<kCount>(packed, [&](int column) { body(Size<kCount>{}, column); });
  if (static_cast<int>(threadIdx.x) < width - packed) {
    body(Size<1>{}, packed + static_cast<int>(threadIdx.x));
  }
}

template <int kCount, class G, class Values>
BURNISH_DEVICE void overwrite_stretches(G* row, int begin, int end, const Values& values) {
  for (int stretch = begin; stretch < end; stretch += kBlock * kCount) {
    const int column = stretch + static_cast<int>(threadIdx.x) * kCount;
    const Floats<kCount> x = column < end ? values(Size<kCount>{}, column) : Floats<kCount>{};
    __syncthreads();
    if (column < end) store(row + column, x);
  }
}

/// Fills a row with `values(Size, column)`. It may lie over the row that they are read from, and be
/// narrower: each stretch is read by all before any of it is written, from left to right.
template <int kCount, class G, class Values>
BURNISH_DEVICE void overwrite_row(G* row, int width, const Values& values) {
  const int packed = width / kCount * kCount;
  overwrite_stretches<kCount>(row, 0, packed, values);
  overwrite_stretches<1>(row, packed, width, values);
}

}  // namespace burnish::kernels::cuda
