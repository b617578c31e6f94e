#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {
namespace {

/// A team takes a row, and a thread a pack from each half of one head.
template <class T, int kCount>
BURNISH_KERNEL rotate(const RopeArgs args, const Team team) {
  const int64_t row = team.index();
  if (row >= args.rows) return;
  const auto half = static_cast<int>(args.head_dim / 2);
  const float sign = args.inverse ? -1 : 1;
  const float* angles = args.angles + row * args.head_dim;
  const T* x = row_of<T>(args.x, row);
  T* y = row_of<T>(args.y, row);
  team.for_each_pack<kCount>(static_cast<int>(args.heads) * half, [&](int pair) {
    const int head = pair / half;
    const int within = pair - head * half;
    const int column = pair + head * half;
    Floats<kCount> first = load<kCount>(x + column);
    Floats<kCount> second = load<kCount>(x + column + half);
    if (head < args.rotated_heads) {
      const Floats<kCount> cosine = load<kCount>(angles + within);
      const Floats<kCount> sine = load<kCount>(angles + half + within);
      BURNISH_EACH (i, kCount) {
        const float turned = first[i] * cosine[i] - second[i] * sine[i] * sign;
        second[i] = second[i] * cosine[i] + first[i] * sine[i] * sign;
        first[i] = turned;
      }
    }
    store(y + column, first);
    store(y + column + half, second);
  });
}

/// For any layout. A thread takes one element.
template <class T>
BURNISH_KERNEL rotate_elements(const RopeArgs args, const Team team) {
  const int64_t row = team.index();
  if (row >= args.rows) return;
  const auto dim = static_cast<int>(args.head_dim);
  const auto half = static_cast<int>(args.span / 2);
  const float* angles = args.angles + row * args.span;
  const T* x = row_of<T>(args.x, row);
  team.for_each_pack<1>(static_cast<int>(args.heads) * dim, [&](int column) {
    const int within = column % dim - static_cast<int>(args.offset);
    Floats<1> own = load<1>(x + column);
    if (column / dim < args.rotated_heads && within >= 0 && within < 2 * half) {
      const int pair = args.interleaved ? within / 2 : within % half;
      const bool is_second = args.interleaved ? within % 2 == 1 : within >= half;
      const int apart = args.interleaved ? 1 : half;
      const Floats<1> other = load<1>(x + column + (is_second ? -apart : apart));
      const float sign = is_second == args.inverse ? -1 : 1;
      own[0] = own[0] * angles[pair] + other[0] * angles[half + pair] * sign;
    }
    store(row_of<T>(args.y, row, column), own);
  });
}

}  // namespace

void rope(const RopeArgs& args) {
  const int pairs = narrow_width(args.heads * args.head_dim) / 2;
  if (args.interleaved || args.span < args.head_dim) {
    const Team team = team_for(narrow_width(args.heads * args.head_dim));
    return with_variant(args.x.dtype, false, [&]<class V>(V) {
      launch("rope", blocks_for(args.rows, team), rotate_elements<typename V::Type>, args, team);
    });
  }
  const bool in_packs =
      args.head_dim / 2 % kPack == 0 && aligned({args.x, args.y, flat(args.angles)});
  with_variant(args.x.dtype, in_packs, [&]<class V>(V) {
    const Team team = team_for(pairs / V::kCount);
    launch("rope", blocks_for(args.rows, team), rotate<typename V::Type, V::kCount>, args, team);
  });
}

}  // namespace burnish::kernels::cuda
