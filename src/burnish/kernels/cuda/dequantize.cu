#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {
namespace {

BURNISH_DEVICE float scale_of(const QuantizedView& codes, int64_t row, int block) {
  const int64_t place = row * codes.blocks_per_row + block;
  if (codes.groups == nullptr) return static_cast<const float*>(codes.scales)[place];
  const float* own = codes.groups + row * codes.group_stride;
  const int group = (static_cast<int>(own[kPhase]) + block) / int{kScaleGroup};
  const float level = codes.scale_codebook[static_cast<const uint8_t*>(codes.scales)[place]];
  // A fused multiply-add would round otherwise than the twin.
  return __fmul_rn(level, own[kFactors + group]) + own[kOffset];
}

/// A pack's codes lie in one 64-bit word, so a warp's stores are adjacent.
template <class T, int kCount>
BURNISH_KERNEL expand(const QuantizeArgs args, const Team team) {
  constexpr int kHalfRun = kPackedRun / 2;
  const int64_t row = team.index();
  if (row >= args.rows) return;
  const QuantizedView& codes = args.quantized;
  const bool bytes = codes.codebook == nullptr;
  team.for_each_pack<kCount>(static_cast<int>(codes.columns), [&](int column) {
    const int half_run = column / kHalfRun;
    const uint8_t* place = codes.data + row * codes.stride +
                           (bytes ? column : half_run / 2 * kHalfRun + column % kHalfRun);
    uint64_t word = kCount == 1 ? *place : *reinterpret_cast<const uint64_t*>(place);
    if (!bytes) word >>= half_run % 2 * 4;
    const float scale = scale_of(codes, row, column / static_cast<int>(codes.block_size));
    Floats<kCount> x;
    BURNISH_EACH (i, kCount) {
      const auto code = static_cast<int8_t>(word >> (8 * i));
      x[i] =
          (bytes ? static_cast<float>(code) : codes.codebook[code & (kCodebookSize - 1)]) * scale;
    }
    store(row_of<T>(args.values, row, column), x);
  });
}

}  // namespace

void dequantize_weights(const QuantizeArgs& args) {
  const int width = narrow_width(args.quantized.columns);
  with_variant(args.values.dtype, width % kPack == 0 && aligned({args.values}), [&]<class V>(V) {
    const Team team = team_for(width / V::kCount);
    launch("decode_weights", blocks_for(args.rows, team), expand<typename V::Type, V::kCount>, args,
           team);
  });
}

}  // namespace burnish::kernels::cuda
