#include "burnish/nn/attention/compressor.h"

#include <ATen/ops/cat.h>

#include <cmath>

#include "burnish/nn/attention/mixer.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {
namespace {

/// Softmax-gated pooling. `members` is [blocks, tokens]: the slots of one block, or of two if
/// blocks overlap.
Tensor pooled(const Tensor& projected, const Tensor& members, const Tensor& bias, bool overlaps) {
  const Tensor rows = projected.index_select(0, members.clamp_min(0).flatten()).to(at::kFloat);
  // [blocks, previous or current, position in the block, features]
  Tensors parts = rows.view({members.size(0), overlaps ? 2 : 1, bias.size(0), -1}).chunk(2, 3);
  parts[1] = parts[1] + bias;
  const int64_t size = bias.size(1) / 2;
  for (Tensor& part : parts) {
    part = overlaps
               ? at::cat({part.select(1, 0).slice(2, 0, size), part.select(1, 1).slice(2, size)}, 1)
               : part.squeeze(1);
  }
  const Tensor gates = parts[1].masked_fill(members.lt(0).unsqueeze(2), -INFINITY).softmax(1);
  return (parts[0] * gates).sum(1).to(projected.dtype());
}

}  // namespace

Compressor::Compressor(Parameters& parameters, const CompressorSpec& spec, int64_t hidden_size,
                       int64_t layer, int64_t column)
    : spec_(spec),
      layer_(layer),
      column_(column),
      projection_(parameters, spec.projection, hidden_size,
                  std::vector<int64_t>(spec.compress_rate > 1 ? 2 : 1, spec.projected_size() / 2)),
      norm_(parameters, spec.norm, {spec.rope.head_dim}) {
  if (spec.compress_rate == 1) return;
  const int64_t gates = spec.projected_size() / 2;
  position_bias_ = parameters.vectors.add(
      {{spec.position_bias,
        spec.compress_rate * gates,
        {},
        {.file_shape = {spec.compress_rate, gates}, .save_dtype = at::kFloat}}});
}

Tensor Compressor::compress(const Tensor& x, const Tensor& cos_sin,
                            const ForwardContext& ctx) const {
  const auto norm_and_rotate = [&](const Tensor& rows, const Tensor& positions_cos_sin) {
    return ops::rope(norm_.forward(rows), positions_cos_sin, 1, spec_.rope);
  };
  if (spec_.compress_rate == 1)
    return keys_by_slot(norm_and_rotate(projection_.forward(x, ctx), cos_sin), ctx, layer_,
                        column_);
  const int64_t size = spec_.rope.head_dim;
  const Tensor projected = keys_by_slot(projection_.forward(x, ctx), ctx, layer_, column_ + size);
  const KvCache* cache = ctx.mixer->cache;
  Tensor all = cache != nullptr ? cache->layers.at(layer_).narrow(1, column_, size)
                                : ops::zeros({projected.size(0), size}, projected.options());
  const SlotMapping::Blocks& blocks = ctx.mixer->slot_mapping.blocks(spec_.compress_rate);
  if (!blocks.ends.defined()) return all;
  const auto pool = [members = blocks.members.slice(1, spec_.overlaps ? 0 : spec_.compress_rate),
                     overlaps = spec_.overlaps](const Tensors& in) {
    return Tensors{pooled(in[0], members, in[1], overlaps)};
  };
  const Tensor means = ops::recompute(
      {projected, ops::leaf(*position_bias_).view({spec_.compress_rate, -1})}, pool)[0];
  return all.index_copy_(0, blocks.ends, norm_and_rotate(means, blocks.cos_sin));
}

}  // namespace burnish::nn
