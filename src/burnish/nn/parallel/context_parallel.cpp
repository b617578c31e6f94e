#include "burnish/nn/parallel/context_parallel.h"

#include <array>
#include <numeric>

#include "burnish/nn/parallel/tensor_parallel.h"

namespace burnish::nn {
namespace {

/// Permutes chunks between the ranks' zigzag order and token order.
Tensor reordered(const Tensor& rows, int64_t ranks, bool to_token_order) {
  Tensor out = ops::empty(rows.sizes(), rows.options());
  const Tensors from = rows.chunk(2 * ranks);
  const Tensors to = out.chunk(2 * ranks);
  for (int64_t zigzag_index = 0; zigzag_index < 2 * ranks; ++zigzag_index) {
    const int64_t chunk_index =
        zigzag_index % 2 == 0 ? zigzag_index / 2 : 2 * ranks - 1 - zigzag_index / 2;
    to[to_token_order ? chunk_index : zigzag_index].copy_(
        from[to_token_order ? zigzag_index : chunk_index]);
  }
  return out;
}

}  // namespace

ContextSplit::ContextSplit(int64_t tokens, const comm::Mesh& mesh) : context_(mesh.context) {
  const int64_t multiple =
      context_.size() * std::lcm(context_.is_single_rank() ? 1 : 2, mesh.tensor.size());
  padded_ = (tokens + multiple - 1) / multiple * multiple;
}

int64_t ContextSplit::local_index(int64_t token) const {
  if (context_.is_single_rank()) return token;
  const int64_t chunk_size = padded_ / (2 * context_.size());
  const auto in_chunk = [&](int64_t index) {
    return std::clamp<int64_t>(token - index * chunk_size, 0, chunk_size);
  };
  return in_chunk(context_.rank()) + in_chunk(2 * context_.size() - 1 - context_.rank());
}

data::Intervals ContextSplit::local_queries(data::Intervals visible) const {
  if (context_.is_single_rank()) return visible;
  for (std::vector<int32_t>* bounds : {&visible.first, &visible.end}) {
    for (int32_t& bound : *bounds) bound = static_cast<int32_t>(local_index(bound));
  }
  return visible;
}

ops::KvAllGather ContextSplit::key_exchange() const {
  if (context_.is_single_rank()) return {};
  return {[group = context_](const Tensor& local) {
            return reordered(all_gather_rows(local, group), group.size(), true);
          },
          [group = context_](const Tensor& all) {
            return reduce_scatter_rows(reordered(all, group.size(), false), group);
          }};
}

data::Batch padded_to(data::Batch batch, int64_t size) {
  constexpr std::array<int32_t, 1> kPadding{};
  while (batch.size() < size) {
    batch.append(kPadding);
    batch.multiplicity.back() = 0;
  }
  if (!batch.dropout_keys.empty()) batch.dropout_keys.resize(batch.tokens.size());
  return batch;
}

}  // namespace burnish::nn
