#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {
namespace {

template <class T, int kCount>
BURNISH_KERNEL drop(const DropoutArgs args, const Team team) {
  const int64_t row = team.index();
  if (row >= args.rows) return;
  const uint32_t seed = mix(args.dropout.token_keys[row] ^ args.dropout.site);
  T* y = row_of<T>(args.y, row);
  team.for_each_pack<kCount>(static_cast<int>(args.width), [&](int column) {
    const Floats<kCount> x = load<kCount>(row_of<T>(args.x, row, column));
    Floats<kCount> out = load_optional<kCount>(args.accumulate ? y : nullptr, column);
    BURNISH_EACH (i, kCount) {
      const uint32_t draw = noise_at(seed, args.dropout.offset + column + i);
      out[i] += x[i] * (draw >= args.dropout.threshold ? args.dropout.keep_scale : 0);
    }
    store(y + column, out);
  });
}

}  // namespace

void dropout(const DropoutArgs& args) {
  const int width = narrow_width(args.width);
  with_variant(args.x.dtype, width % kPack == 0 && aligned({args.x, args.y}), [&]<class V>(V) {
    const Team team = team_for(width / V::kCount);
    launch("dropout", blocks_for(args.rows, team), drop<typename V::Type, V::kCount>, args, team);
  });
}

}  // namespace burnish::kernels::cuda
