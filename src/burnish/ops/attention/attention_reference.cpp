#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <limits>

#include "burnish/ops/attention/attention.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/operands.h"

namespace burnish::ops {
namespace {

/// `x` holds only the tile's queries and keys.
Tensor tile_reference(const Qkv& x, const AttentionOptions& options, const MaskBlock& tile) {
  // [num_kv_heads, rows, dim]. The query heads of a GQA group are stacked along the rows.
  const auto by_head = [&](const Tensor& rows, int64_t dim) {
    return rows.to(at::kFloat)
        .unflatten(1, {-1, dim})
        .transpose(0, 1)
        .reshape({options.num_kv_heads, -1, dim});
  };
  const auto of_keys = [&](const Tensor& all) { return all.slice(0, tile.key, tile.key_end); };
  const Tensor rows =
      at::arange(tile.query, tile.query_end, options.mask.first.options()).unsqueeze(1);
  const Tensor masked =
      rows.lt(of_keys(options.mask.first)).logical_or(rows.ge(of_keys(options.mask.end)));
  Tensor scores = by_head(x.q, options.head_dim)
                      .matmul(by_head(x.k, options.head_dim).mT())
                      .view({options.num_heads, x.q.size(0), -1}) *
                  options.scale;
  if (options.softcap != 0) scores = (scores / options.softcap).tanh() * options.softcap;
  scores = scores.masked_fill(masked, std::numeric_limits<float>::lowest());
  if (options.sinks.value.defined())
    scores =
        at::cat({scores, leaf(options.sinks).view({-1, 1, 1}).expand({-1, rows.size(0), 1})}, 2);
  Tensor weights = scores.softmax(-1).narrow(2, 0, x.k.size(0)).masked_fill(masked, 0);
  if (options.dropout.active()) {
    Dropout dropout = options.dropout;
    dropout.token_keys =
        dropout.token_keys.slice(0, dropout.offset + tile.query, dropout.offset + tile.query_end);
    Tensors factors;
    for (uint32_t head = 0; head < options.num_heads; ++head) {
      factors.push_back(dropout.keep_mask(of_keys(options.dropout.token_keys), head));
    }
    weights = weights * at::stack(factors);
  }
  const Tensor out = weights.reshape({options.num_kv_heads, -1, x.k.size(0)})
                         .matmul(by_head(x.v, options.value_dim()));
  return out.view({options.num_heads, x.q.size(0), -1}).transpose(0, 1).flatten(1).to(x.q.dtype());
}

Qkv part_of(const Qkv& x, const MaskBlock& tile) {
  return {x.q.slice(0, tile.query, tile.query_end), x.k.slice(0, tile.key, tile.key_end),
          x.v.slice(0, tile.key, tile.key_end)};
}

/// Query tiles, each with the range of keys that it attends to. Fully masked tiles are skipped.
std::vector<MaskBlock> tiles_of(int64_t queries, const AttentionOptions& options) {
  constexpr int64_t kMaxScores = int64_t{1} << 25;
  const ColumnMask& mask = options.mask;
  const Tensor firsts = (mask.host_first.defined() ? mask.host_first : mask.first).cpu();
  const Tensor ends = (mask.host_end.defined() ? mask.host_end : mask.end).cpu();
  const int32_t* first = data<int32_t>(firsts);
  const int32_t* end = data<int32_t>(ends);

  std::vector<MaskBlock> tiles;
  for (int32_t query = 0; query < queries;) {
    MaskBlock tile{query, static_cast<int32_t>(std::min<int64_t>(query + kTileQueries, queries)), 0,
                   static_cast<int32_t>(firsts.numel())};
    const auto is_masked = [&](int32_t key) {
      return std::max(first[key], tile.query) >= std::min(end[key], tile.query_end);
    };
    while (tile.key < tile.key_end && is_masked(tile.key)) ++tile.key;
    while (tile.key < tile.key_end && is_masked(tile.key_end - 1)) --tile.key_end;
    if (tile.key < tile.key_end) {
      const int64_t fitting = 1 + kMaxScores / (options.num_heads * (tile.key_end - tile.key));
      tile.query_end = static_cast<int32_t>(std::min<int64_t>(tile.query_end, query + fitting));
      tiles.push_back(tile);
    }
    query = tile.query_end;
  }
  return tiles;
}

AttentionOutput tiled_forward(const Qkv& x, const AttentionOptions& options) {
  const NoGrad no_grad;
  const Tensor out = zeros({x.q.size(0), options.num_heads * options.value_dim()}, x.q.options());
  for (const MaskBlock& tile : tiles_of(x.q.size(0), options)) {
    out.slice(0, tile.query, tile.query_end).copy_(tile_reference(part_of(x, tile), options, tile));
  }
  return {out, {}};
}

/// Recomputes each tile, and differentiates it with autograd.
void tiled_backward(const Qkv& x, const AttentionOptions& options,
                    const AttentionOutput& /*output*/, const Tensor& grad_out, const Qkv& grads) {
  const auto fp32 = x.q.options().dtype(at::kFloat);
  const Qkv sums{grads.q.zero_(), zeros(x.k.sizes(), fp32), zeros(x.v.sizes(), fp32)};
  for (const MaskBlock& tile : tiles_of(x.q.size(0), options)) {
    const c10::AutoGradMode with_grad(true);
    const Qkv part = part_of(x, tile);
    const Qkv sum = part_of(sums, tile);
    const Qkv leaves{leaf({part.q.to(at::kFloat), sum.q}), leaf({part.k.to(at::kFloat), sum.k}),
                     leaf({part.v.to(at::kFloat), sum.v})};
    backward({tile_reference(leaves, options, tile)},
             {grad_out.slice(0, tile.query, tile.query_end).to(at::kFloat)});
  }
  grads.k.copy_(sums.k);
  grads.v.copy_(sums.v);
}

}  // namespace

const AttentionBackend kTiledAttention{tiled_forward, tiled_backward};

Tensor attention_reference(const Qkv& x, const AttentionOptions& options) {
  return tile_reference(
      x, options, {0, static_cast<int32_t>(x.q.size(0)), 0, static_cast<int32_t>(x.k.size(0))});
}

}  // namespace burnish::ops
