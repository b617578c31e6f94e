#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {
namespace {

template <int kCount>
BURNISH_KERNEL add_and_round(const StochasticAddArgs args) {
  const int64_t first = thread_in_grid() * kCount;
  if (first >= args.count) return;
  uint16_t* place = static_cast<uint16_t*>(args.sum) + first;
  const Floats<kCount> x = load<kCount>(args.x + first);
  Pack<uint16_t, kCount> sum = load_raw<kCount>(place);
  BURNISH_EACH (i, kCount) {
    const float exact = __uint_as_float(uint32_t{sum[i]} << 16) + x[i];
    const uint32_t rounded = __float_as_uint(exact) + (noise_at(args.seed, first + i) >> 16);
    sum[i] = static_cast<uint16_t>(isnan(exact) ? 0x7fc0 : rounded >> 16);
  }
  store_raw(place, sum);
}

/// A thread's pack of codes is one 64-bit word, and four threads share a scale.
BURNISH_KERNEL encode(const QuantizeMomentArgs args) {
  static_assert(kMomentBlock == int64_t{kPack} << 2);
  const Team team{2};
  const int64_t first = thread_in_grid() * kPack;
  const bool live = first < args.count;
  const Floats<kPack> x = live ? load<kPack>(args.values + first) : Floats<kPack>{};
  float scale = 0;
  BURNISH_EACH (i, kPack) scale = fmaxf(scale, fabsf(x[i]));
  scale = team.largest(scale);
  if (!live) return;
  if (team.member() == 0) args.scales[team.index()] = scale;
  uint64_t codes = 0;
  BURNISH_EACH (i, kPack) {
    const float root = sqrtf(fabsf(x[i]) / (scale > 0 ? scale : 1));
    const float draw = (static_cast<float>(noise_at(args.seed, first + i) >> 22) + 0.5F) * 0x1p-10F;
    int code = static_cast<int>((args.second_moment ? sqrtf(root) * 255 : root * 127) + draw);
    if (args.second_moment && x[i] > 0 && code == 0) code = 1;
    codes |= uint64_t{static_cast<uint8_t>(x[i] < 0 ? -code : code)} << (8 * i);
  }
  reinterpret_cast<uint64_t*>(args.quantized)[thread_in_grid()] = codes;
}

BURNISH_KERNEL decode(const QuantizeMomentArgs args) {
  const int64_t first = thread_in_grid() * kPack;
  if (first >= args.count) return;
  const uint64_t codes = reinterpret_cast<const uint64_t*>(args.quantized)[thread_in_grid()];
  const float scale = args.scales[first / kMomentBlock];
  Floats<kPack> x;
  BURNISH_EACH (i, kPack) {
    const auto code = static_cast<uint8_t>(codes >> (8 * i));
    const float share = args.second_moment ? static_cast<float>(code) / 255
                                           : static_cast<float>(static_cast<int8_t>(code)) / 127;
    const float square = share * fabsf(share);
    x[i] = (args.second_moment ? square * square : square) * scale;
  }
  store(args.values + first, x);
}

int64_t blocks_over(int64_t count, int pack) { return divide_up(count, int64_t{kBlock} * pack); }

}  // namespace

void stochastic_add(const StochasticAddArgs& args) {
  if (args.count % kPack == 0 && aligned({flat(args.x), flat(args.sum)})) {
    launch("add_rounded", blocks_over(args.count, kPack), add_and_round<kPack>, args);
  } else {
    launch("add_rounded", blocks_over(args.count, 1), add_and_round<1>, args);
  }
}

void quantize_moment(const QuantizeMomentArgs& args) {
  launch("encode_moment", blocks_over(args.count, kPack), encode, args);
}

void dequantize_moment(const QuantizeMomentArgs& args) {
  launch("decode_moment", blocks_over(args.count, kPack), decode, args);
}

}  // namespace burnish::kernels::cuda
