#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {
namespace {

BURNISH_DEVICE float scale_of(const Codes& codes, int64_t row, int block) {
  const int64_t place = row * codes.blocks + block;
  if (codes.groups == nullptr) return static_cast<const float*>(codes.scales)[place];
  const float* own = codes.groups + row * codes.group_stride;
  const int group = (static_cast<int>(own[kPhase]) + block) / int{kScaleGroup};
  const float level = codes.scale_levels[static_cast<const uint8_t*>(codes.scales)[place]];
  // A fused multiply-add would round otherwise than the twin.
  return __fmul_rn(level, own[kFactors + group]) + own[kOffset];
}

/// A pack's codes lie in one 64-bit word, so a warp's stores are adjacent.
template <class T, int kCount>
BURNISH_KERNEL expand(const CodingArgs args, const Team team) {
  constexpr int kHalfRun = kCodeRun / 2;
  const int64_t row = team.index();
  if (row >= args.rows) return;
  const Codes& codes = args.codes;
  const bool bytes = codes.levels == nullptr;
  team.for_each_pack<kCount>(static_cast<int>(codes.columns), [&](int column) {
    const int half_run = column / kHalfRun;
    const uint8_t* place = codes.data + row * codes.stride +
                           (bytes ? column : half_run / 2 * kHalfRun + column % kHalfRun);
    uint64_t word = kCount == 1 ? *place : *reinterpret_cast<const uint64_t*>(place);
    if (!bytes) word >>= half_run % 2 * 4;
    const float scale = scale_of(codes, row, column / static_cast<int>(codes.block));
    Floats<kCount> x;
    BURNISH_EACH (i, kCount) {
      const auto code = static_cast<int8_t>(word >> (8 * i));
      x[i] = (bytes ? static_cast<float>(code) : codes.levels[code & (kLevels - 1)]) * scale;
    }
    store(row_of<T>(args.values, row, column), x);
  });
}

}  // namespace

void decode_weights(const CodingArgs& args) {
  const int width = narrow_width(args.codes.columns);
  with_variant(args.values.dtype, width % kPack == 0 && aligned({args.values}), [&]<class V>(V) {
    const Team team = team_for(width / V::kCount);
    launch("decode_weights", blocks_for(args.rows, team), expand<typename V::Type, V::kCount>, args,
           team);
  });
}

}  // namespace burnish::kernels::cuda
