#include "burnish/kernels/cpu/isa/common.h"

namespace burnish::kernels::cpu::BURNISH_ISA {
namespace {

constexpr int64_t kGrain = 1 << 15;
constexpr uint32_t kExponent = 0x7f800000;
constexpr int kBlockVectors = kMomentBlock / kLanes;

BURNISH_INLINE Words noise_from(uint32_t seed, int64_t first) {
  return noise_at(Words{} + seed, bits_as<Words>(lane_numbers()) + static_cast<uint32_t>(first));
}

BURNISH_INLINE Floats power_of_two_below(Floats x) {
  return bits_as<Floats>(bits_as<Words>(x) & kExponent);
}

template <bool kSquares>
BURNISH_INLINE void encode_block(const QuantizeMomentArgs& args, int64_t first) {
  Floats x[kBlockVectors];
  Floats scale{};
  BURNISH_UNROLLED_FOR (int64_t v = 0; v < kBlockVectors; ++v) {
    x[v] = load(args.values + first + v * kLanes);
    scale = max(scale, magnitude(x[v]));
  }
  scale = largest_size(scale);
  args.scales[first / kMomentBlock] = scale[0];
  scale = scale > 0 ? scale : splat(1);
  BURNISH_UNROLLED_FOR (int64_t v = 0; v < kBlockVectors; ++v) {
    const Floats root = sqrt(magnitude(x[v]) / scale);
    const auto draw = bits_as<Ints>(noise_from(args.seed, first + v * kLanes) >> 22);
    const Floats level = (kSquares ? sqrt(root) * 255 : root * 127) +
                         (__builtin_convertvector(draw, Floats) + 0.5F) * 0x1p-10F;
    Ints code = __builtin_convertvector(level, Ints);
    if constexpr (kSquares) {
      code = (x[v] > 0) & (code == 0) ? Ints{} + 1 : code;
    } else {
      code = x[v] < 0 ? -code : code;
    }
    store_bytes(args.quantized + first + v * kLanes, code);
  }
}

template <bool kSquares>
BURNISH_INLINE void decode_vector(const QuantizeMomentArgs& args, int64_t first) {
  const Ints code = load_bytes(args.quantized + first);
  const Floats share = kSquares ? __builtin_convertvector(code & 0xff, Floats) / 255
                                : __builtin_convertvector(code, Floats) / 127;
  const Floats square = share * magnitude(share);
  store(args.values + first,
        (kSquares ? square * square : square) * args.scales[first / kMomentBlock]);
}

/// For each column of some rows, the power of two that brings its block into the format's range.
template <class T>
void find_factors(const Fp8RoundArgs& args, int64_t begin, int64_t end, float* factors) {
  for_each_vector(args.width, [&](int64_t i, int64_t) { store(factors + i, splat(1e-30F)); });
  for (int64_t row = begin; row < end; ++row) {
    const T* x = row_of<T>(args.x, row);
    for_each_vector(args.width, [&](int64_t i, int64_t n) {
      store(factors + i, max(magnitude(load(x + i, n)), load(factors + i)));
    });
  }
  for (int64_t first = 0; args.block_width > 1 && first < args.width; first += args.block_width) {
    const int64_t count = min(args.block_width, args.width - first);
    Floats most{};
    for_each_vector(count,
                    [&](int64_t i, int64_t n) { most = max(most, load(factors + first + i, n)); });
    most = largest_size(most);
    for_each_vector(count, [&](int64_t i, int64_t n) { store(factors + first + i, most, n); });
  }
  for_each_vector(args.width, [&](int64_t i, int64_t) {
    store(factors + i, power_of_two_below(args.format.max_value / load(factors + i)));
  });
}

template <class T>
void round_rows(const Fp8RoundArgs& args, int64_t begin, int64_t end, const float* factors) {
  const Fp8Format format = args.format;
  for (int64_t row = begin; row < end; ++row) {
    const T* x = row_of<T>(args.x, row);
    T* y = row_of<T>(args.y, row);
    for_each_vector(args.width, [&](int64_t i, int64_t n) {
      const Floats factor = load(factors + i);
      const Floats scaled = load(x + i, n) * factor;
      // Beside this, fp32 has the spacing that the format has at the value.
      const Floats large =
          max(power_of_two_below(scaled), splat(format.min_normal)) * (format.epsilon * 0x1.8p23F);
      store(y + i, (scaled + large - large) / factor, n);
    });
  }
}

}  // namespace

void stochastic_add(const StochasticAddArgs& args) {
  for_each_range(args.count, kGrain, [&](int64_t begin, int64_t end) {
    Bf16* sum = static_cast<Bf16*>(args.sum) + begin;
    const float* x = args.x + begin;
    const uint32_t seed = args.seed;
    for_each_vector(end - begin, [&](int64_t i, int64_t n) {
      const Floats exact = load(sum + i, n) + load(x + i, n);
      const Words rounded = (bits_as<Words>(exact) + (noise_from(seed, begin + i) >> 16)) >> 16;
      const auto is_number = exact == exact;  // NOLINT(misc-redundant-expression)
      store_halves(sum + i, narrow(is_number ? rounded : Words{} + 0x7fc0), n);
    });
  });
}

void quantize_moment(const QuantizeMomentArgs& given) {
  for_each_range(given.count, kGrain, [&](int64_t begin, int64_t end) {
    const QuantizeMomentArgs args = given;  // which no store of a code can then alias
    for (int64_t first = begin; first < end; first += kMomentBlock) {
      args.second_moment ? encode_block<true>(args, first) : encode_block<false>(args, first);
    }
  });
}

void dequantize_moment(const QuantizeMomentArgs& given) {
  for_each_range(given.count, kGrain, [&](int64_t begin, int64_t end) {
    const QuantizeMomentArgs args = given;
    for (int64_t first = begin; first < end; first += kLanes) {
      args.second_moment ? decode_vector<true>(args, first) : decode_vector<false>(args, first);
    }
  });
}

void fp8_round(const Fp8RoundArgs& args) {
  with_type(args.x.dtype, [&]<class T>(T) {
    const int64_t grain = round_up(rows_per_task(args.width), args.block_rows);
    for_each_range(args.rows, grain, [&](int64_t begin, int64_t end) {
      auto* factors = static_cast<float*>(thread_scratch(4 * round_up(args.width, kLanes)));
      for (int64_t first = begin; first < end; first += args.block_rows) {
        find_factors<T>(args, first, min(first + args.block_rows, end), factors);
        round_rows<T>(args, first, min(first + args.block_rows, end), factors);
      }
    });
  });
}

}  // namespace burnish::kernels::cpu::BURNISH_ISA
