#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {
namespace {

/// Replaces x with f(x), and returns the slopes.
template <int kCount>
BURNISH_DEVICE Floats<kCount> evaluate(Activation function, Floats<kCount>& x) {
  Floats<kCount> slope;
  if (function == Activation::kSilu || function == Activation::kQuickGelu) {
    const float gain = function == Activation::kSilu ? 1 : kQuickGeluAlpha;
    BURNISH_EACH (i, kCount) {
      const float gate = logistic(gain * x[i]);
      slope[i] = gate * (1 + gain * x[i] * (1 - gate));
      x[i] *= gate;
    }
  } else if (function == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 is logistic(2u).
    constexpr float kLinear = 2 * 0.7978845608F;
    constexpr float kCubic = kLinear * 0.044715F;
    BURNISH_EACH (i, kCount) {
      const float square = x[i] * x[i];
      const float gate = logistic(x[i] * (kLinear + kCubic * square));
      slope[i] = gate * (1 + x[i] * (1 - gate) * (kLinear + 3 * kCubic * square));
      x[i] *= gate;
    }
  } else if (function == Activation::kGelu) {
    BURNISH_EACH (i, kCount) {
      const float below = 0.5F + 0.5F * erff(x[i] * 0.70710678F);
      slope[i] = below + x[i] * quick_exp(-0.5F * x[i] * x[i]) * 0.39894228F;
      x[i] *= below;
    }
  } else {
    BURNISH_EACH (i, kCount) {
      slope[i] = x[i] > 0 ? 1 : 0;
      x[i] = x[i] < 0 ? 0 : x[i];
    }
  }
  return slope;
}

template <class T, int kCount, bool kBackward>
BURNISH_KERNEL activate(const ActivationArgs args, const Team team) {
  const int64_t row = team.index();
  if (row >= args.rows) return;
  const bool gated = args.value.data != nullptr;
  team.for_each_pack<kCount>(static_cast<int>(args.width), [&](int column) {
    Floats<kCount> x = load<kCount>(row_of<T>(args.x, row, column));
    const Floats<kCount> value = load_optional<kCount>(row_of<T>(args.value, row), column);
    if constexpr (kBackward) {
      const Floats<kCount> grad = load<kCount>(row_of<T>(args.grad_y, row, column));
      Floats<kCount> slope = evaluate(args.function, x);
      BURNISH_EACH (i, kCount) {
        slope[i] *= gated ? grad[i] * value[i] : grad[i];
        x[i] *= grad[i];
      }
      store(row_of<T>(args.out, row, column), slope);
      if (gated) store(row_of<T>(args.grad_value, row, column), x);
    } else {
      evaluate(args.function, x);
      BURNISH_EACH (i, kCount) x[i] = gated ? x[i] * value[i] : x[i];
      store(row_of<T>(args.out, row, column), x);
    }
  });
}

}  // namespace

void activation(const ActivationArgs& args) {
  const int width = narrow_width(args.width);
  const bool in_packs =
      width % kPack == 0 && aligned({args.x, args.value, args.grad_y, args.out, args.grad_value});
  with_variant(args.x.dtype, in_packs, [&]<class V>(V) {
    using T = typename V::Type;
    const Team team = team_for(width / V::kCount);
    auto* kernel = activate<T, V::kCount, false>;
    if (args.grad_y.data != nullptr) kernel = activate<T, V::kCount, true>;
    launch("activation", blocks_for(args.rows, team), kernel, args, team);
  });
}

}  // namespace burnish::kernels::cuda
