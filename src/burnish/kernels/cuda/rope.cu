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
  const float* angles = args.cos_sin + row * args.head_dim;
  const T* x = row_of<T>(args.x, row);
  T* y = row_of<T>(args.y, row);
  team.for_each_pack<kCount>(static_cast<int>(args.num_heads) * half, [&](int pair) {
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

/// For any layout. A thread takes one pack, which lies wholly inside or outside each half of the
/// span.
template <class T, int kCount>
BURNISH_KERNEL rotate_part(const RopeArgs args, const Team team) {
  const int64_t row = team.index();
  if (row >= args.rows) return;
  const auto dim = static_cast<int>(args.head_dim);
  const auto half = static_cast<int>(args.rotary_dim / 2);
  const float sign = args.inverse ? -1 : 1;
  const float* angles = args.cos_sin + row * args.rotary_dim;
  const T* x = row_of<T>(args.x, row);
  team.for_each_pack<kCount>(static_cast<int>(args.num_heads) * dim, [&](int column) {
    const int within = column % dim - static_cast<int>(args.offset);
    Floats<kCount> own = load<kCount>(x + column);
    if (column / dim < args.rotated_heads && within >= 0 && within < 2 * half) {
      const int pair = args.interleaved ? within / (2 * kCount) * kCount : within % half;
      const bool is_second = args.interleaved ? within / kCount % 2 == 1 : within >= half;
      const Floats<kCount> cosine = load<kCount>(angles + pair);
      const Floats<kCount> sine = load<kCount>(angles + half + pair);
      if (args.interleaved && kCount > 1) {  // Two packs share a pack of angles.
        BURNISH_EACH (i, kCount / 2) {
          const float c = is_second ? cosine[kCount / 2 + i] : cosine[i];
          const float s = (is_second ? sine[kCount / 2 + i] : sine[i]) * sign;
          const float turned = own[2 * i] * c - own[2 * i + 1] * s;
          own[2 * i + 1] = own[2 * i + 1] * c + own[2 * i] * s;
          own[2 * i] = turned;
        }
      } else {
        const int apart = args.interleaved ? 1 : half;
        const Floats<kCount> other = load<kCount>(x + column + (is_second ? -apart : apart));
        const float way = is_second ? sign : -sign;
        BURNISH_EACH (i, kCount) own[i] = own[i] * cosine[i] + other[i] * sine[i] * way;
      }
    }
    store(row_of<T>(args.y, row, column), own);
  });
}

}  // namespace

void rope(const RopeArgs& args) {
  const int width = narrow_width(args.num_heads * args.head_dim);
  const bool is_whole = !args.interleaved && args.rotary_dim == args.head_dim;
  const bool in_packs = args.rotary_dim / 2 % kPack == 0 && args.head_dim % kPack == 0 &&
                        args.offset % kPack == 0 && aligned({args.x, args.y, flat(args.cos_sin)});
  with_variant(args.x.dtype, in_packs, [&]<class V>(V) {
    using T = typename V::Type;
    const Team team = team_for((is_whole ? width / 2 : width) / V::kCount);
    launch("rope", blocks_for(args.rows, team),
           is_whole ? rotate<T, V::kCount> : rotate_part<T, V::kCount>, args, team);
  });
}

}  // namespace burnish::kernels::cuda
