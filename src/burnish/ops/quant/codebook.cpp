#include "burnish/ops/quant/codebook.h"

#include <ATen/ops/bucketize.h>

#include <algorithm>
#include <array>
#include <span>

#include "burnish/kernels/quantized.h"

namespace burnish::ops {
namespace {

using Levels = std::array<float, kernels::kCodebookSize>;

/// Quantiles of the normal distribution, from the QLoRA paper.
constexpr Levels kNormalLevels{-1.0F,        -0.6961928F,  -0.52507305F,  -0.3949175F,
                               -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
                               0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                               0.44070983F,  0.562617F,    0.72295684F,   1.0F};
/// FP4 has two zeros, and so only 15 values.
constexpr Levels kFloatTwelfths{-12,     -8, -6, -4, -3, -2, -0.0625F, 0,
                                0.0625F, 2,  3,  4,  6,  8,  12,       12};
constexpr Levels kWholeLevels{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};

Tensor tensor_of_levels(std::span<const float> values) {
  Tensor tensor = empty({std::ssize(values)}, at::kFloat);
  std::ranges::copy(values, tensor.data_ptr<float>());
  return tensor;
}

/// Point `i` of those that cut [0.1, 1] into equal parts, rounded as torch.linspace does it: once,
/// and from the nearer end.
float cut_at(int i, int parts) {
  const double step = (1 - 0.1F) / static_cast<float>(parts);
  return static_cast<float>(i < (parts + 1) / 2 ? 0.1F + step * i : 1 - step * (parts - i));
}

}  // namespace

Tensor codebook_of(QuantType code) {
  if (code == QuantType::kFp4) return tensor_of_levels(kFloatTwelfths).div_(12);
  return tensor_of_levels(code == QuantType::kNf4 ? kNormalLevels : kWholeLevels);
}

const Tensor& scale_codebook() {
  static const Tensor levels = [] {
    // Each decade has twice the levels of the one below, in the middles of its equal parts.
    std::vector<float> all{0, 1};
    int parts = 1;
    for (const float decade : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
      for (int i = 0; i < parts; ++i) {
        const float level = decade * ((cut_at(i, parts) + cut_at(i + 1, parts)) / 2);
        all.insert(all.end(), {level, -level});
      }
      parts *= 2;
    }
    std::ranges::sort(all);
    return tensor_of_levels(all);
  }();
  return levels;
}

Tensor nearest_index(const Tensor& values, const Tensor& levels) {
  return at::bucketize(values, (levels.slice(0, 0, -1) + levels.slice(0, 1)) / 2, true);
}

Tensor nearest_scale_index(const Tensor& values) {
  // A look-up on a grid in place of a search. bitsandbytes has the same grid on the CPU, so even
  // the few scales that it tips to the second nearest level agree.
  constexpr int64_t kSteps = 65535;
  static const Tensor bytes = [] {
    const Tensor points = empty({kSteps + 1}, at::kFloat).fill_(1).cumsum_(0) - 1;
    return nearest_index(points * 2 / kSteps - 1, scale_codebook()).to(at::kByte);
  }();
  const Tensor places = (values + 1).mul_(kSteps / 2.0).add_(0.5).to(at::kInt);
  return bytes.index_select(0, places.view({-1})).view(values.sizes());
}

}  // namespace burnish::ops
