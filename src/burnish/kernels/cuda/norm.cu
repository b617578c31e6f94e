// A team takes one run. It reads the run again for each pass, which the caches serve, so any width
// needs the same few registers.

#include "burnish/kernels/cuda/launch.cuh"

namespace burnish::kernels::cuda {
namespace {

/// Enough to fill the largest GPU. It is fixed, so that sums are the same on every one.
constexpr int64_t kGradBlocks = 1024;

/// A team past the last run gets one of no width, and so still takes part in reductions.
struct Run {
  int64_t row = 0;
  int64_t start = 0;
  int width = 0;

  BURNISH_DEVICE Run(const NormShape& shape, int64_t index) {
    if (index >= shape.rows * shape.groups) return;
    row = shape.groups == 1 ? index : index / shape.groups;
    start = (index - row * shape.groups) * shape.width;
    width = static_cast<int>(shape.width);
  }

  template <class T>
  [[nodiscard]] BURNISH_DEVICE T* in(const Matrix& matrix) const {
    return row_of<T>(matrix, row, start);
  }
};

/// S is the stream's type, and T the output's.
template <class S, class T, int kCount>
BURNISH_KERNEL normalise(const NormArgs args, const Team team) {
  const Run run(args.shape, team.index());
  const auto size = static_cast<float>(args.shape.width);
  const S* stream = run.in<S>(args.residual);
  const T* delta = run.in<T>(args.delta);
  S* sum = run.in<S>(args.sum);

  float total = 0;
  float squares = 0;
  team.for_each_pack<kCount>(run.width, [&](int column) {
    Floats<kCount> x = load<kCount>(stream + column);
    if (delta != nullptr) {
      const Floats<kCount> change = load<kCount>(delta + column);
      // Rounded now, as the later passes will read it.
      BURNISH_EACH (i, kCount) x[i] = static_cast<float>(static_cast<S>(x[i] + change[i]));
      store(sum + column, x);
    }
    BURNISH_EACH (i, kCount) {
      total += x[i];
      squares += x[i] * x[i];
    }
  });
  const S* source = delta != nullptr ? sum : stream;
  float mean = 0;
  if (args.shape.subtract_mean) {
    mean = team.sum(total) / size;
    squares = 0;
    team.for_each_pack<kCount>(run.width, [&](int column) {
      const Floats<kCount> x = load<kCount>(source + column);
      BURNISH_EACH (i, kCount) squares += (x[i] - mean) * (x[i] - mean);
    });
  }
  const float scale = rsqrtf(team.sum(squares) / size + args.shape.eps);
  if (run.width > 0 && team.member() == 0) {
    args.statistics[2 * team.index()] = mean;
    args.statistics[2 * team.index() + 1] = scale;
  }

  T* y = run.in<T>(args.y);
  team.for_each_pack<kCount>(run.width, [&](int column) {
    Floats<kCount> x = load<kCount>(source + column);
    const Floats<kCount> weight = load<kCount>(args.weight + column);
    const Floats<kCount> bias = load_optional<kCount>(args.bias, column);
    BURNISH_EACH (i, kCount) x[i] = (x[i] - mean) * scale * weight[i] + bias[i];
    store(y + column, x);
  });
}

template <int kCount>
BURNISH_DEVICE void add_to(float* sums, int column, bool first, Floats<kCount> x) {
  if (sums == nullptr) return;
  const Floats<kCount> before = load_optional<kCount>(first ? nullptr : sums, column);
  BURNISH_EACH (i, kCount) x[i] += before[i];
  store(sums + column, x);
}

/// Each team takes every so many runs, and sums the weight's and the bias's gradients over them in
/// its own row of `weight_sums` and `bias_sums`, which stay in the cache.
template <class S, class T, int kCount>
BURNISH_LARGE_KERNEL normalise_grad(const NormGradArgs args, const Team team,
                                    const Matrix weight_sums, const Matrix bias_sums) {
  const auto size = static_cast<float>(args.shape.width);
  const int64_t teams = int64_t{gridDim.x} * kBlock >> team.log_size;
  for (int64_t round = 0; round < args.shape.rows * args.shape.groups; round += teams) {
    const int64_t index = round + team.index();
    const Run run(args.shape, index);
    const S* sum = run.in<S>(args.sum);
    const T* grad_y = run.in<T>(args.grad_y);
    const float mean = run.width > 0 ? args.statistics[2 * index] : 0;
    const float scale = run.width > 0 ? args.statistics[2 * index + 1] : 0;

    float along = 0;
    float total = 0;
    team.for_each_pack<kCount>(run.width, [&](int column) {
      Floats<kCount> x = load<kCount>(sum + column);
      const Floats<kCount> grad = load<kCount>(grad_y + column);
      const Floats<kCount> weight = load<kCount>(args.weight + column);
      BURNISH_EACH (i, kCount) {
        x[i] = (x[i] - mean) * scale * grad[i];
        along += x[i] * weight[i];
        total += grad[i] * weight[i];
      }
      add_to(row_of<float>(weight_sums, team.index()), column, round == 0, x);
      add_to(row_of<float>(bias_sums, team.index()), column, round == 0, grad);
    });
    along = team.sum(along) / size;
    total = args.shape.subtract_mean ? team.sum(total) / size : 0;

    team.for_each_pack<kCount>(run.width, [&](int column) {
      const Floats<kCount> x = load<kCount>(sum + column);
      const Floats<kCount> grad = load<kCount>(grad_y + column);
      const Floats<kCount> weight = load<kCount>(args.weight + column);
      Floats<kCount> out = load_optional<kCount>(run.in<S>(args.grad_sum), column);
      BURNISH_EACH (i, kCount) {
        out[i] += (grad[i] * weight[i] - total - (x[i] - mean) * scale * along) * scale;
      }
      store(run.in<S>(args.grad_residual) + column, out);
      if (args.grad_delta.data != nullptr) store(run.in<T>(args.grad_delta) + column, out);
    });
  }
}

}  // namespace

void norm(const NormArgs& args) {
  const int width = narrow_width(args.shape.width);
  const bool in_packs = width % kPack == 0 && aligned({args.residual, args.delta, args.sum, args.y,
                                                       flat(args.weight), flat(args.bias)});
  with_variant(args.residual.dtype, args.y.dtype, in_packs, [&]<class V>(V) {
    const Team team = team_for(width / V::kCount);
    launch("norm", blocks_for(args.shape.rows * args.shape.groups, team),
           normalise<typename V::Wide, typename V::Type, V::kCount>, args, team);
  });
}

void norm_grad(const NormGradArgs& args) {
  const int width = narrow_width(args.shape.width);
  const int64_t runs = args.shape.rows * args.shape.groups;
  const bool in_packs =
      width % kPack == 0 && aligned({args.sum, args.grad_y, args.grad_sum, args.grad_residual,
                                     args.grad_delta, flat(args.weight)});
  const Team team = team_for(in_packs ? width / kPack : width);
  const int64_t blocks = std::min(blocks_for(runs, team), kGradBlocks);
  const int64_t busy_teams = std::min(runs, blocks * kBlock >> team.log_size);
  const auto sums_for = [&](const float* grad) {
    return grad != nullptr && runs > 0 ? scratch(busy_teams * width) : nullptr;
  };
  const auto for_weight = sums_for(args.grad_weight);
  const auto for_bias = sums_for(args.grad_bias);
  const Matrix weight_sums{for_weight.get(), Dtype::kF32, width};
  const Matrix bias_sums{for_bias.get(), Dtype::kF32, width};
  with_variant(args.sum.dtype, args.grad_y.dtype, in_packs, [&]<class V>(V) {
    launch("norm_grad", blocks, normalise_grad<typename V::Wide, typename V::Type, V::kCount>, args,
           team, weight_sums, bias_sums);
  });
  if (for_weight) column_sum({busy_teams, width, weight_sums, args.grad_weight});
  if (for_bias) column_sum({busy_teams, width, bias_sums, args.grad_bias});
}

}  // namespace burnish::kernels::cuda
