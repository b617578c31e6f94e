#include "burnish/kernels/cpu/isa/common.h"

namespace burnish::kernels::cpu::BURNISH_ISA {
namespace {

template <class T>
[[gnu::flatten]] void rotate_row(const RopeArgs& args, int64_t row) {
  const int64_t half = args.head_dim / 2;
  const float sign = args.inverse ? -1 : 1;
  const float* angles = args.angles + row * args.head_dim;
  const T* x = row_of<T>(args.x, row);
  T* y = row_of<T>(args.y, row);
  for (int64_t head = 0; head < args.rotated_heads; ++head, x += 2 * half, y += 2 * half) {
    for_each_vector(half, [&](int64_t i, int64_t n) {
      const Floats cosine = load(angles + i, n);
      const Floats sine = load(angles + half + i, n) * sign;
      const Floats first = load(x + i, n);
      const Floats second = load(x + half + i, n);
      store(y + i, first * cosine - second * sine, n);
      store(y + half + i, second * cosine + first * sine, n);
    });
  }
  __builtin_memcpy(y, x, (args.heads - args.rotated_heads) * args.head_dim * sizeof(T));
}

}  // namespace

void rope(const RopeArgs& args) {
  with_type(args.x.dtype, [&]<class T>(T) {
    const int64_t grain = rows_per_task(args.heads * args.head_dim);
    for_each_range(args.rows, grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) rotate_row<T>(args, row);
    });
  });
}

}  // namespace burnish::kernels::cpu::BURNISH_ISA
