#include "burnish/weights/task_vectors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <mutex>
#include <numeric>

#include "burnish/core/hash.h"

namespace burnish::weights {
namespace {

/// Sizes order as their bits do.
uint32_t size_bits(float value) { return std::bit_cast<uint32_t>(value) & 0x7fffffffU; }

uint32_t draw(uint32_t key, uint32_t column) {
  uint32_t x = key + column * 0x9e3779b9U;
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

/// Draws under it have this chance.
uint32_t bar_for(double chance) {
  return static_cast<uint32_t>(std::clamp(chance * 0x1p32, 0.0, 0x1p32 - 1));
}

/// One model's change to the base.
class Change {
 public:
  Change(const TensorMerge& blend, const MergeInput& model)
      : method_(model.density < 1 ? blend.method : MergeMethod::kTaskArithmetic),
        base_(*blend.base),
        model_(model) {
    if (method_ == MergeMethod::kTies) find_cut();
    if (blend.rescale && method_ != MergeMethod::kTaskArithmetic) find_gain();
  }

  [[nodiscard]] Tensor thinned(const RowBlock& block, const Tensor& base) const {
    Tensor values = block.read(model_.matrix).sub_(base);
    thin(block, values);
    return values;
  }
  [[nodiscard]] float weight() const { return static_cast<float>(model_.weight); }
  /// What gives the thinned change the L1 norm that it had.
  [[nodiscard]] float gain() const { return gain_; }

 private:
  static constexpr int kBinShift = 19;
  static constexpr int kPlaceBits = 64 - kBinShift;
  static constexpr uint64_t kLastPlace = (uint64_t{1} << kPlaceBits) - 1;

  void for_each_change(const std::function<void(const RowBlock&, const Tensor&)>& body) const {
    for_each_block(base_.shape, [&](const RowBlock& block) {
      body(block, block.read(model_.matrix).sub_(block.read(base_)));
    });
  }

  /// Finds the last element that is kept. A count by leading bits tells its bin, and then only that
  /// bin's elements are ranked. Of equal ones, the earlier are kept.
  void find_cut() {
    constexpr size_t kBins = size_t{1} << (31 - kBinShift);
    auto wanted =
        static_cast<int64_t>(model_.density * static_cast<double>(base_.shape[0] * base_.shape[1]));
    std::mutex mutex;
    std::vector<int64_t> counts(kBins);
    for_each_change([&](const RowBlock& /*block*/, const Tensor& values) {
      std::array<uint32_t, kBins> own{};
      for (const float value : std::span(values.const_data_ptr<float>(), values.numel()))
        ++own[size_bits(value) >> kBinShift];
      const std::scoped_lock lock(mutex);
      for (size_t bin = 0; bin < kBins; ++bin) counts[bin] += own[bin];
    });
    if (wanted == 0) cut_size_ = kInfinity;
    uint32_t bin = kBins - 1;
    for (; wanted > counts[bin]; --bin) wanted -= counts[bin];
    if (wanted == 0 || bin == 0) return;  // The first bin is as good as zero.
    std::vector<uint64_t> ranks;
    ranks.reserve(counts[bin]);
    for_each_change([&](const RowBlock& block, const Tensor& values) {
      std::vector<uint64_t> own;
      uint64_t place = block.first * base_.shape[1];
      for (const float value : std::span(values.const_data_ptr<float>(), values.numel())) {
        if (size_bits(value) >> kBinShift == bin)
          own.push_back(uint64_t{size_bits(value)} << kPlaceBits | (kLastPlace - place));
        ++place;
      }
      const std::scoped_lock lock(mutex);
      ranks.insert(ranks.end(), own.begin(), own.end());
    });
    std::ranges::nth_element(ranks, ranks.begin() + (wanted - 1), std::greater{});
    const uint64_t last = ranks.at(wanted - 1);
    cut_size_ = bin << kBinShift | static_cast<uint32_t>(last >> kPlaceBits);
    cut_place_ = static_cast<int64_t>(kLastPlace - (last & kLastPlace));
  }

  void find_gain() {
    constexpr double kLeast = 1e-7;
    std::vector<double> before(block_count(base_.shape));
    std::vector<double> after(before.size());
    const Tensor ones = ops::empty({block_rows(base_.shape), base_.shape[1]}, at::kFloat).fill_(1);
    for_each_change([&](const RowBlock& block, const Tensor& values) {
      before[block.index] = deterministic_dot(values.abs_(), ones);
      thin(block, values);
      after[block.index] = deterministic_dot(values, ones);
    });
    const double kept = std::reduce(after.begin(), after.end());
    if (kept >= kLeast)
      gain_ = static_cast<float>(std::reduce(before.begin(), before.end()) / kept);
  }

  void thin(const RowBlock& block, const Tensor& values) const {
    const int64_t width = base_.shape[1];
    for (int64_t row = 0; row < block.count && method_ != MergeMethod::kTaskArithmetic; ++row) {
      const std::span own(values.data_ptr<float>() + row * width, width);
      const Hash key = Hash().add(model_.seed).add(block.first + row);
      if (method_ == MergeMethod::kTies) {
        const int64_t early =
            std::clamp<int64_t>(cut_place_ + 1 - (block.first + row) * width, 0, width);
        keep_from(own.first(early), cut_size_);
        keep_from(own.subspan(early), cut_size_ + 1);
      } else if (model_.epsilon == 0 || width == 1) {
        keep_at_random(own, key.value32());
      } else {
        keep_by_rank(own, key.value());
      }
    }
  }

  static void keep_from(std::span<float> values, uint32_t least) {
    for (float& value : values) value = size_bits(value) >= least ? value : 0;
  }

  void keep_at_random(std::span<float> values, uint32_t key) const {
    const uint32_t bar = bar_for(model_.density);
    for (uint32_t i = 0; i < values.size(); ++i) values[i] = draw(key, i) < bar ? values[i] : 0;
  }

  /// The chance rises evenly with the rank in the row, over density ± epsilon. A rank is the chance
  /// of beating another element at random, so one such match stands in for sorting the row.
  void keep_by_rank(std::span<float> values, uint64_t key) const {
    const auto width = static_cast<uint32_t>(values.size());
    const uint32_t low = bar_for(model_.density - model_.epsilon);
    const uint32_t high = bar_for(model_.density + model_.epsilon);
    std::vector<uint32_t> rivals(width);
    for (uint32_t i = 0; i < width; ++i) {
      const auto other = static_cast<uint32_t>(uint64_t{draw(key >> 32, i)} * (width - 1) >> 32);
      rivals[i] = other + (other >= i ? 1 : 0);
    }
    // Of equal sizes, the later ranks higher.
    for (uint32_t i = 0; i < width; ++i)
      rivals[i] = size_bits(values[rivals[i]]) + (rivals[i] > i ? 1 : 0);
    for (uint32_t i = 0; i < width; ++i) {
      const uint32_t bar = size_bits(values[i]) >= rivals[i] ? high : low;
      values[i] = draw(static_cast<uint32_t>(key), i) < bar ? values[i] : 0;
    }
  }

  static constexpr uint32_t kInfinity = 0x7f800000U;

  MergeMethod method_;
  store::StoredTensor base_;
  MergeInput model_;
  uint32_t cut_size_ = 0;
  int64_t cut_place_ = -1;
  float gain_ = 1;
};

/// Adds to `result` those changes that have the sign of their weighted sum.
void add_agreeing(const Tensor& result, const Tensors& values, const std::vector<Change>& changes,
                  const TensorMerge& blend) {
  constexpr int64_t kRun = 1024;
  const auto lambda = static_cast<float>(blend.lambda);
  const bool normalize = blend.normalize;
  for (int64_t first = 0; first < result.numel(); first += kRun) {
    const int64_t count = std::min(kRun, result.numel() - first);
    std::array<float, kRun> total{};
    std::array<float, kRun> sum{};
    std::array<float, kRun> weights{};
    for (size_t model = 0; model < changes.size(); ++model) {
      float* own = values[model].data_ptr<float>() + first;
      const float gain = changes[model].gain();
      const float weight = changes[model].weight();
      for (int64_t i = 0; i < count; ++i) total[i] += own[i] = own[i] * gain * weight;
    }
    for (size_t model = 0; model < changes.size(); ++model) {
      const float* own = values[model].const_data_ptr<float>() + first;
      const float weight = changes[model].weight();
      for (int64_t i = 0; i < count; ++i) {
        const bool agrees = (total[i] >= 0 ? own[i] : -own[i]) > 0;
        sum[i] += agrees ? own[i] : 0;
        weights[i] += agrees ? weight : 0;
      }
    }
    float* out = result.data_ptr<float>() + first;
    for (int64_t i = 0; i < count; ++i) {
      const float divisor = normalize && weights[i] != 0 ? weights[i] : 1;
      out[i] += sum[i] / divisor * lambda + total[i] * 0;  // A NaN has no sign, but must show.
    }
  }
}

}  // namespace

BlockMerger merge_task_vectors(const TensorMerge& blend) {
  constexpr double kLeast = 1e-8;
  std::vector<Change> changes;
  double total = 0;
  for (const MergeInput& model : blend.inputs) {
    changes.emplace_back(blend, model);
    total += model.weight;
  }
  const bool elects = blend.method == MergeMethod::kTies ||
                      blend.method == MergeMethod::kDareTies || blend.method == MergeMethod::kDella;
  const double scale = blend.lambda / (blend.normalize && std::abs(total) >= kLeast ? total : 1);
  return [blend, changes, elects, scale](const RowBlock& block) {
    Tensor result = block.read(*blend.base);
    Tensors values;
    for (const Change& change : changes) values.push_back(change.thinned(block, result));
    if (elects) add_agreeing(result, values, changes, blend);
    for (size_t i = 0; i < changes.size() && !elects; ++i)
      result.add_(values[i], changes[i].gain() * changes[i].weight() * scale);
    return result;
  };
}

}  // namespace burnish::weights
