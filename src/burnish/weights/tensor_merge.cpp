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
constexpr int64_t kBlocksInPiece = 32;

void for_blocks_in(const store::Shape& shape, int64_t first, int64_t count,
                   const std::function<void(const RowBlock&)>& body) {
  const int64_t rows = block_rows(shape);
  kernels::cpu::for_each_range(count, rows, [&](int64_t begin, int64_t end) {
    body({(first + begin) / rows, first + begin, end - begin});
  });
}

/// fp64 [vectors, vectors], or `by_row` [rows, vectors, vectors]: the products of each pair of the
/// vectors that `read` gives.
Tensor products(const store::Shape& shape, int64_t vectors, bool by_row,
                const std::function<Tensors(const RowBlock&)>& read) {
  const Tensor sums =
      ops::zeros({by_row ? shape[0] : block_count(shape), vectors, vectors}, at::kDouble);
  for_each_block(shape, [&](const RowBlock& block) {
    const Tensors parts = read(block);
    const Tensor own =
        by_row ? sums.narrow(0, block.first, block.count) : sums.narrow(0, block.index, 1);
    auto cells = own.accessor<double, 3>();
    for (int64_t i = 0; i < vectors; ++i) {
      for (int64_t j = 0; j <= i; ++j) {
        for (int64_t row = 0; row < own.size(0); ++row)
          cells[row][i][j] = by_row ? deterministic_dot(parts[i][row], parts[j][row])
                                    : deterministic_dot(parts[i], parts[j]);
      }
    }
  });
  return by_row ? sums : sums.sum(0, true);
}

BlockMerger weighted_sum(std::vector<MergeInput> parts) {
  return [parts = std::move(parts)](const RowBlock& block) {
    Tensor sum = block.read(parts[0].matrix);
    if (parts[0].weight != 1) sum.mul_(parts[0].weight);
    for (const MergeInput& part : std::span(parts).subspan(1))
      sum.add_(block.read(part.matrix), part.weight);
    return sum;
  };
}

BlockMerger linear(TensorMerge blend) {
  double total = 0;
  for (const MergeInput& part : blend.inputs) total += part.weight;
  for (MergeInput& part : blend.inputs) part.weight /= blend.normalize ? total : 1;
  return weighted_sum(std::move(blend.inputs));
}

/// The other model's weight is the share of the arc to go along.
BlockMerger slerp(const TensorMerge& blend) {
  constexpr double kInLine = 0.9995;
  const MergeInput& other = blend.inputs[0];
  const Tensor sums = products(blend.shape(), 2, false, [&](const RowBlock& block) {
    return Tensors{block.read(*blend.base), block.read(other.matrix)};
  })[0];
  const double lengths = std::sqrt(sums[0][0].item<double>() * sums[1][1].item<double>());
  const double cosine = lengths > 0 ? sums[1][0].item<double>() / lengths : 0;
  const auto share = [&](double t) {
    const double angle = std::acos(cosine);
    return std::abs(cosine) > kInLine ? t : std::sin(t * angle) / std::sin(angle);
  };
  return weighted_sum(
      {{*blend.base, share(1 - other.weight)}, {other.matrix, share(other.weight)}});
}

/// Jang et al., 2024: the better the models' changes agree, the more of their mean is taken.
BlockMerger model_stock(const TensorMerge& blend) {
  constexpr double kLeast = 1e-6;
  const int64_t count = std::ssize(blend.inputs);
  const auto changes = [blend](const RowBlock& block, const Tensor& base) {
    Tensors all;
    for (const MergeInput& other : blend.inputs) all.push_back(block.read(other.matrix).sub_(base));
    return all;
  };
  const Tensor sums = products(blend.shape(), count, blend.row_wise, [&](const RowBlock& block) {
    return changes(block, block.read(*blend.base));
  });
  const Tensor lengths = sums.diagonal(0, 1, 2).sqrt();
  const Tensor cosines =
      (sums / (lengths.unsqueeze(1) * lengths.unsqueeze(2)).clamp_min(kLeast)).clamp(-1, 1);
  const Tensor cosine = cosines.tril(-1).sum({1, 2}) * 2 / (count * (count - 1));
  // Where the divisor vanishes the changes cancel, and so there is no mean to take.
  const Tensor divisor = 1 + (count - 1) * cosine;
  const Tensor share = (cosine / divisor)
                           .masked_fill_(divisor.abs() < kLeast, 0)
                           .to(at::kFloat)
                           .unsqueeze(1)
                           .expand({blend.shape()[0], 1});
  return [base = *blend.base, changes, share](const RowBlock& block) {
    Tensor result = block.read(base);
    const Tensors all = changes(block, result);
    for (const Tensor& change : std::span(all).subspan(1)) all[0].add_(change);
    result.addcmul_(all[0], share.narrow(0, block.first, block.count));
    return result;
  };
}

BlockMerger mixer_for(const TensorMerge& blend) {
  switch (blend.method) {
    case MergeMethod::kLinear:
    case MergeMethod::kPassthrough: return linear(blend);
    case MergeMethod::kSlerp: return slerp(blend);
    case MergeMethod::kModelStock: return model_stock(blend);
    default: return merge_task_vectors(blend);
  }
}

}  // namespace

Tensor RowBlock::read(const store::StoredTensor& matrix) const {
  // A decoder may keep the matrix that it last worked on.
  static std::mutex decoding;
  std::unique_lock lock(decoding, std::defer_lock);
  if (matrix.decode) lock.lock();
  Tensor rows = matrix.read_rows(first, count);
  return rows.scalar_type() == at::kFloat ? rows : ops::empty(rows.sizes(), at::kFloat).copy_(rows);
}

double deterministic_dot(const Tensor& a, const Tensor& b) {
  constexpr int64_t kLanes = 32;
  constexpr int64_t kRun = 32 * kLanes;  // so few that fp32 holds their sums
  const float* x = a.const_data_ptr<float>();
  const float* y = b.const_data_ptr<float>();
  const int64_t whole = a.numel() / kLanes * kLanes;
  double sum = std::inner_product(x + whole, x + a.numel(), y + whole, 0.0);
  for (int64_t first = 0; first < whole; first += kRun) {
    std::array<float, kLanes> lanes{};
    for (int64_t i = first; i < std::min(first + kRun, whole); i += kLanes) {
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

store::TensorSource merged_source(TensorMerge blend, at::ScalarType type) {
  store::TensorSource source{blend.name, type, blend.shape()};
  source.chunk_rows = kBlocksInPiece * block_rows(source.shape);
  source.rows = [blend = std::move(blend), type, mix = BlockMerger()](int64_t first,
                                                                      int64_t count) mutable {
    if (!mix) mix = mixer_for(blend);
    Tensor rows = ops::empty({count, blend.shape()[1]}, type);
    for_blocks_in(blend.shape(), first, count, [&](const RowBlock& block) {
      rows.narrow(0, block.first - first, block.count)
          .copy_(store::checked_cast(mix(block), type, blend.name));
    });
    if (first + count == blend.shape()[0]) mix = nullptr;
    return rows;
  };
  return source;
}

}  // namespace burnish::weights
