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

/// For non-negative floats, the bit patterns sort in the same order as the values.
uint32_t magnitude_bits(float value) { return std::bit_cast<uint32_t>(value) & 0x7fffffffU; }

uint32_t random_bits(uint32_t key, uint32_t column) {
  uint32_t x = key + column * 0x9e3779b9U;
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

/// `random_bits` falls below the result with this probability.
uint32_t threshold_for(double probability) {
  return static_cast<uint32_t>(std::clamp(probability * 0x1p32, 0.0, 0x1p32 - 1));
}

/// One model's weights minus the base model's.
class TaskVector {
 public:
  TaskVector(const TensorMerge& merge, const MergeInput& model)
      : method_(model.density < 1 ? merge.method : MergeMethod::kTaskArithmetic),
        base_(*merge.base),
        model_(model) {
    if (method_ == MergeMethod::kTies) find_threshold();
    if (merge.rescale && method_ != MergeMethod::kTaskArithmetic) find_rescale();
  }

  [[nodiscard]] Tensor sparsified(const RowBlock& block, const Tensor& base) const {
    Tensor values = block.read(model_.matrix).sub_(base);
    sparsify(block, values);
    return values;
  }
  [[nodiscard]] float weight() const { return static_cast<float>(model_.weight); }
  /// The factor that restores the L1 norm after sparsifying.
  [[nodiscard]] float rescale() const { return rescale_; }

 private:
  static constexpr int kBinShift = 19;
  static constexpr int kIndexBits = 64 - kBinShift;
  static constexpr uint64_t kMaxIndex = (uint64_t{1} << kIndexBits) - 1;

  void for_each_delta(const std::function<void(const RowBlock&, const Tensor&)>& body) const {
    for_each_block(base_.shape, [&](const RowBlock& block) {
      body(block, block.read(model_.matrix).sub_(block.read(base_)));
    });
  }

  /// Finds TIES's top-k cutoff by radix select: a histogram of leading bits locates its bin, and
  /// only that bin is ranked. Ties keep the earlier element.
  void find_threshold() {
    constexpr size_t kBins = size_t{1} << (31 - kBinShift);
    auto remaining =
        static_cast<int64_t>(model_.density * static_cast<double>(base_.shape[0] * base_.shape[1]));
    std::mutex mutex;
    std::vector<int64_t> counts(kBins);
    for_each_delta([&](const RowBlock& /*block*/, const Tensor& values) {
      std::array<uint32_t, kBins> local{};
      for (const float value : std::span(values.const_data_ptr<float>(), values.numel()))
        ++local[magnitude_bits(value) >> kBinShift];
      const std::scoped_lock lock(mutex);
      for (size_t bin = 0; bin < kBins; ++bin) counts[bin] += local[bin];
    });
    if (remaining == 0) cutoff_magnitude_ = kInfinity;
    uint32_t bin = kBins - 1;
    for (; remaining > counts[bin]; --bin) remaining -= counts[bin];
    if (remaining == 0 || bin == 0) return;  // The first bin is as good as zero.
    std::vector<uint64_t> ranks;
    ranks.reserve(counts[bin]);
    for_each_delta([&](const RowBlock& block, const Tensor& values) {
      std::vector<uint64_t> local;
      uint64_t index = block.first * base_.shape[1];
      for (const float value : std::span(values.const_data_ptr<float>(), values.numel())) {
        if (magnitude_bits(value) >> kBinShift == bin)
          local.push_back(uint64_t{magnitude_bits(value)} << kIndexBits | (kMaxIndex - index));
        ++index;
      }
      const std::scoped_lock lock(mutex);
      ranks.insert(ranks.end(), local.begin(), local.end());
    });
    std::ranges::nth_element(ranks, ranks.begin() + (remaining - 1), std::greater{});
    const uint64_t last = ranks.at(remaining - 1);
    cutoff_magnitude_ = bin << kBinShift | static_cast<uint32_t>(last >> kIndexBits);
    cutoff_index_ = static_cast<int64_t>(kMaxIndex - (last & kMaxIndex));
  }

  void find_rescale() {
    constexpr double kEpsilon = 1e-7;
    std::vector<double> before(block_count(base_.shape));
    std::vector<double> after(before.size());
    const Tensor ones = ops::empty({block_rows(base_.shape), base_.shape[1]}, at::kFloat).fill_(1);
    for_each_delta([&](const RowBlock& block, const Tensor& values) {
      before[block.index] = deterministic_dot(values.abs_(), ones);
      sparsify(block, values);
      after[block.index] = deterministic_dot(values, ones);
    });
    const double kept = std::reduce(after.begin(), after.end());
    if (kept >= kEpsilon)
      rescale_ = static_cast<float>(std::reduce(before.begin(), before.end()) / kept);
  }

  void sparsify(const RowBlock& block, const Tensor& values) const {
    const int64_t columns = base_.shape[1];
    for (int64_t row = 0; row < block.count && method_ != MergeMethod::kTaskArithmetic; ++row) {
      const std::span local(values.data_ptr<float>() + row * columns, columns);
      const Hash key = Hash().add(model_.seed).add(block.first + row);
      if (method_ == MergeMethod::kTies) {
        const int64_t early =
            std::clamp<int64_t>(cutoff_index_ + 1 - (block.first + row) * columns, 0, columns);
        keep_from(local.first(early), cutoff_magnitude_);
        keep_from(local.subspan(early), cutoff_magnitude_ + 1);
      } else if (model_.epsilon == 0 || columns == 1) {
        keep_at_random(local, key.value32());
      } else {
        keep_by_rank(local, key.value());
      }
    }
  }

  static void keep_from(std::span<float> values, uint32_t min_magnitude) {
    for (float& value : values) value = magnitude_bits(value) >= min_magnitude ? value : 0;
  }

  void keep_at_random(std::span<float> values, uint32_t key) const {
    const uint32_t threshold = threshold_for(model_.density);
    for (uint32_t i = 0; i < values.size(); ++i)
      values[i] = random_bits(key, i) < threshold ? values[i] : 0;
  }

  /// DELLA: the keep probability rises linearly with magnitude rank in the row, over density ±
  /// epsilon. A rank is the probability of beating a random other element, so one such comparison
  /// replaces a sort.
  void keep_by_rank(std::span<float> values, uint64_t key) const {
    const auto columns = static_cast<uint32_t>(values.size());
    const uint32_t low = threshold_for(model_.density - model_.epsilon);
    const uint32_t high = threshold_for(model_.density + model_.epsilon);
    std::vector<uint32_t> rivals(columns);
    for (uint32_t i = 0; i < columns; ++i) {
      const auto other =
          static_cast<uint32_t>(uint64_t{random_bits(key >> 32, i)} * (columns - 1) >> 32);
      rivals[i] = other + (other >= i ? 1 : 0);
    }
    // On a tie, the later element ranks higher.
    for (uint32_t i = 0; i < columns; ++i)
      rivals[i] = magnitude_bits(values[rivals[i]]) + (rivals[i] > i ? 1 : 0);
    for (uint32_t i = 0; i < columns; ++i) {
      const uint32_t threshold = magnitude_bits(values[i]) >= rivals[i] ? high : low;
      values[i] = random_bits(static_cast<uint32_t>(key), i) < threshold ? values[i] : 0;
    }
  }

  static constexpr uint32_t kInfinity = 0x7f800000U;

  MergeMethod method_;
  store::StoredTensor base_;
  MergeInput model_;
  uint32_t cutoff_magnitude_ = 0;
  int64_t cutoff_index_ = -1;
  float rescale_ = 1;
};

/// TIES's sign election: adds to `result` only the deltas that have the sign of the weighted sum.
void add_sign_consensus(const Tensor& result, const Tensors& values,
                        const std::vector<TaskVector>& task_vectors, const TensorMerge& merge) {
  constexpr int64_t kTile = 1024;
  const auto lambda = static_cast<float>(merge.lambda);
  const bool normalize = merge.normalize;
  for (int64_t first = 0; first < result.numel(); first += kTile) {
    const int64_t count = std::min(kTile, result.numel() - first);
    std::array<float, kTile> total{};
    std::array<float, kTile> sum{};
    std::array<float, kTile> weights{};
    for (size_t model = 0; model < task_vectors.size(); ++model) {
      float* local = values[model].data_ptr<float>() + first;
      const float rescale = task_vectors[model].rescale();
      const float weight = task_vectors[model].weight();
      for (int64_t i = 0; i < count; ++i) total[i] += local[i] = local[i] * rescale * weight;
    }
    for (size_t model = 0; model < task_vectors.size(); ++model) {
      const float* local = values[model].const_data_ptr<float>() + first;
      const float weight = task_vectors[model].weight();
      for (int64_t i = 0; i < count; ++i) {
        const bool agrees = (total[i] >= 0 ? local[i] : -local[i]) > 0;
        sum[i] += agrees ? local[i] : 0;
        weights[i] += agrees ? weight : 0;
      }
    }
    float* out = result.data_ptr<float>() + first;
    for (int64_t i = 0; i < count; ++i) {
      const float divisor = normalize && weights[i] != 0 ? weights[i] : 1;
      out[i] += sum[i] / divisor * lambda + total[i] * 0;  // The last term propagates NaN.
    }
  }
}

}  // namespace

BlockMerger merge_task_vectors(const TensorMerge& merge) {
  constexpr double kEpsilon = 1e-8;
  std::vector<TaskVector> task_vectors;
  double total = 0;
  for (const MergeInput& model : merge.inputs) {
    task_vectors.emplace_back(merge, model);
    total += model.weight;
  }
  const bool elects_sign = merge.method == MergeMethod::kTies ||
                           merge.method == MergeMethod::kDareTies ||
                           merge.method == MergeMethod::kDella;
  const double scale = merge.lambda / (merge.normalize && std::abs(total) >= kEpsilon ? total : 1);
  return [merge, task_vectors, elects_sign, scale](const RowBlock& block) {
    Tensor result = block.read(*merge.base);
    Tensors values;
    for (const TaskVector& task_vector : task_vectors)
      values.push_back(task_vector.sparsified(block, result));
    if (elects_sign) add_sign_consensus(result, values, task_vectors, merge);
    for (size_t i = 0; i < task_vectors.size() && !elects_sign; ++i)
      result.add_(values[i], task_vectors[i].rescale() * task_vectors[i].weight() * scale);
    return result;
  };
}

}  // namespace burnish::weights
