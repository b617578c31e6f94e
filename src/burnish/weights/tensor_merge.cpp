#include "burnish/weights/tensor_merge.h"

#include <cmath>
#include <mutex>
#include <numeric>
#include <span>

#include "burnish/kernels/cpu/threads.h"
#include "burnish/store/finite.h"
#include "burnish/weights/task_vectors.h"

namespace burnish::weights {
namespace {

constexpr int64_t kBlockElements = int64_t{1} << 17;
constexpr int64_t kBlocksPerChunk = 32;

void for_blocks_in(const store::Shape& shape, int64_t first, int64_t count,
                   const std::function<void(const RowBlock&)>& body) {
  const int64_t rows = block_rows(shape);
  kernels::cpu::for_each_range(count, rows, [&](int64_t begin, int64_t end) {
    body({(first + begin) / rows, first + begin, end - begin});
  });
}

/// The dot products of the vectors that `read` returns, as a lower triangle: fp64 [1, vectors,
/// vectors], or [rows, vectors, vectors] if `row_wise`.
Tensor gram_matrix(const store::Shape& shape, int64_t vectors, bool row_wise,
                   const std::function<Tensors(const RowBlock&)>& read) {
  const Tensor sums =
      ops::zeros({row_wise ? shape[0] : block_count(shape), vectors, vectors}, at::kDouble);
  for_each_block(shape, [&](const RowBlock& block) {
    const Tensors parts = read(block);
    const Tensor out =
        row_wise ? sums.narrow(0, block.first, block.count) : sums.narrow(0, block.index, 1);
    auto cells = out.accessor<double, 3>();
    for (int64_t i = 0; i < vectors; ++i) {
      for (int64_t j = 0; j <= i; ++j) {
        for (int64_t row = 0; row < out.size(0); ++row)
          cells[row][i][j] = row_wise ? deterministic_dot(parts[i][row], parts[j][row])
                                      : deterministic_dot(parts[i], parts[j]);
      }
    }
  });
  return row_wise ? sums : sums.sum(0, true);
}

BlockMerger weighted_sum(std::vector<MergeInput> parts) {
  return [parts = std::move(parts)](const RowBlock& block) {
    Tensor sum = block.read(parts[0].matrix);
    if (parts[0].weight != 1) sum.mul_(parts[0].weight);
    for (const MergeInput& input : std::span(parts).subspan(1))
      sum.add_(block.read(input.matrix), input.weight);
    return sum;
  };
}

BlockMerger linear(TensorMerge merge) {
  double total = 0;
  for (const MergeInput& input : merge.inputs) total += input.weight;
  for (MergeInput& input : merge.inputs) input.weight /= merge.normalize ? total : 1;
  return weighted_sum(std::move(merge.inputs));
}

/// Spherical interpolation. The other model's weight is t.
BlockMerger slerp(const TensorMerge& merge) {
  constexpr double kColinear = 0.9995;
  const MergeInput& other = merge.inputs[0];
  const Tensor sums = gram_matrix(merge.shape(), 2, false, [&](const RowBlock& block) {
    return Tensors{block.read(*merge.base), block.read(other.matrix)};
  })[0];
  const double norms = std::sqrt(sums[0][0].item<double>() * sums[1][1].item<double>());
  const double cosine = norms > 0 ? sums[1][0].item<double>() / norms : 0;
  const auto coefficient = [&](double t) {
    const double angle = std::acos(cosine);
    return std::abs(cosine) > kColinear ? t : std::sin(t * angle) / std::sin(angle);
  };
  return weighted_sum(
      {{*merge.base, coefficient(1 - other.weight)}, {other.matrix, coefficient(other.weight)}});
}

/// Model Stock (Jang et al., 2024): the smaller the angle between the deltas, the more of their
/// mean is applied.
BlockMerger model_stock(const TensorMerge& merge) {
  constexpr double kEpsilon = 1e-6;
  const int64_t count = std::ssize(merge.inputs);
  const auto deltas = [merge](const RowBlock& block, const Tensor& base) {
    Tensors all;
    for (const MergeInput& other : merge.inputs) all.push_back(block.read(other.matrix).sub_(base));
    return all;
  };
  const Tensor sums = gram_matrix(merge.shape(), count, merge.row_wise, [&](const RowBlock& block) {
    return deltas(block, block.read(*merge.base));
  });
  const Tensor norms = sums.diagonal(0, 1, 2).sqrt();
  const Tensor cosines =
      (sums / (norms.unsqueeze(1) * norms.unsqueeze(2)).clamp_min(kEpsilon)).clamp(-1, 1);
  const Tensor cosine = cosines.tril(-1).sum({1, 2}) * 2 / (count * (count - 1));
  // The divisor vanishes only where the deltas cancel, so their mean is zero anyway.
  const Tensor divisor = 1 + (count - 1) * cosine;
  const Tensor coefficient = (cosine / divisor)
                                 .masked_fill_(divisor.abs() < kEpsilon, 0)
                                 .to(at::kFloat)
                                 .unsqueeze(1)
                                 .expand({merge.shape()[0], 1});
  return [base = *merge.base, deltas, coefficient](const RowBlock& block) {
    Tensor result = block.read(base);
    const Tensors all = deltas(block, result);
    for (const Tensor& delta : std::span(all).subspan(1)) all[0].add_(delta);
    result.addcmul_(all[0], coefficient.narrow(0, block.first, block.count));
    return result;
  };
}

BlockMerger make_merger(const TensorMerge& merge) {
  switch (merge.method) {
    case MergeMethod::kLinear:
    case MergeMethod::kPassthrough: return linear(merge);
    case MergeMethod::kSlerp: return slerp(merge);
    case MergeMethod::kModelStock: return model_stock(merge);
    default: return merge_task_vectors(merge);
  }
}

}  // namespace

Tensor RowBlock::read(const store::StoredTensor& matrix) const {
  // `decode` may cache its last matrix, so it is not thread-safe.
  static std::mutex decoding;
  std::unique_lock lock(decoding, std::defer_lock);
  if (matrix.decode) lock.lock();
  Tensor rows = matrix.read_rows(first, count);
  return rows.scalar_type() == at::kFloat ? rows : ops::empty(rows.sizes(), at::kFloat).copy_(rows);
}

double deterministic_dot(const Tensor& a, const Tensor& b) {
  constexpr int64_t kLanes = 32;
  constexpr int64_t kTile = 32 * kLanes;  // short enough to accumulate in fp32
  const float* x = a.const_data_ptr<float>();
  const float* y = b.const_data_ptr<float>();
  const int64_t aligned = a.numel() / kLanes * kLanes;
  double sum = std::inner_product(x + aligned, x + a.numel(), y + aligned, 0.0);
  for (int64_t first = 0; first < aligned; first += kTile) {
    std::array<float, kLanes> lanes{};
    for (int64_t i = first; i < std::min(first + kTile, aligned); i += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += x[i + lane] * y[i + lane];
    }
    sum = std::accumulate(lanes.begin(), lanes.end(), sum);
  }
  return sum;
}

int64_t block_rows(const store::Shape& shape) {
  return std::max<int64_t>(kBlockElements / shape[1], 1);
}

int64_t block_count(const store::Shape& shape) {
  return (shape[0] + block_rows(shape) - 1) / block_rows(shape);
}

void for_each_block(const store::Shape& shape, const std::function<void(const RowBlock&)>& body) {
  for_blocks_in(shape, 0, shape[0], body);
}

store::TensorSource merged_source(TensorMerge merge, at::ScalarType dtype) {
  store::TensorSource source{merge.name, dtype, merge.shape()};
  source.chunk_rows = kBlocksPerChunk * block_rows(source.shape);
  source.rows = [merge = std::move(merge), dtype, merger = BlockMerger()](int64_t first,
                                                                          int64_t count) mutable {
    if (!merger) merger = make_merger(merge);
    Tensor rows = ops::empty({count, merge.shape()[1]}, dtype);
    for_blocks_in(merge.shape(), first, count, [&](const RowBlock& block) {
      rows.narrow(0, block.first - first, block.count)
          .copy_(store::checked_cast(merger(block), dtype, merge.name));
    });
    if (first + count == merge.shape()[0]) merger = nullptr;
    return rows;
  };
  return source;
}

}  // namespace burnish::weights
