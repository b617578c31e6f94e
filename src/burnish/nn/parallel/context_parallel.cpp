#include "burnish/nn/parallel/context_parallel.h"

#include <array>
#include <numeric>

#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {
namespace {

Tensor gathered(const Tensor& own, const comm::Group& group) {
  Tensor all = ops::empty({own.size(0) * group.size(), own.size(1)}, own.options());
  group.local_shard(all).copy_(own.tensor_data());
  group.all_gather(all);
  return all;
}

Tensor scattered(const Tensor& all, const comm::Group& group) {
  Tensor own = ops::empty({all.size(0) / group.size(), all.size(1)}, all.options());
  group.reduce_scatter(own, all.tensor_data());
  return own;
}

/// Copies runs between the ranks' order and the tokens' own.
Tensor reordered(const Tensor& rows, int64_t ranks, bool into_own_order) {
  Tensor out = ops::empty(rows.sizes(), rows.options());
  const Tensors from = rows.chunk(2 * ranks);
  const Tensors to = out.chunk(2 * ranks);
  for (int64_t held = 0; held < 2 * ranks; ++held) {
    const int64_t run = held % 2 == 0 ? held / 2 : 2 * ranks - 1 - held / 2;
    to[into_own_order ? run : held].copy_(from[into_own_order ? held : run]);
  }
  return out;
}

}  // namespace

ContextSplit::ContextSplit(int64_t tokens, const comm::Mesh& mesh) : context_(mesh.context) {
  const int64_t grain =
      context_.size() * std::lcm(context_.is_single_rank() ? 1 : 2, mesh.tensor.size());
  padded_ = (tokens + grain - 1) / grain * grain;
}

int64_t ContextSplit::local_index(int64_t token) const {
  if (context_.is_single_rank()) return token;
  const int64_t run = padded_ / (2 * context_.size());
  const auto of_run = [&](int64_t index) {
    return std::clamp<int64_t>(token - index * run, 0, run);
  };
  return of_run(context_.rank()) + of_run(2 * context_.size() - 1 - context_.rank());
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
  return {[group = context_](const Tensor& own) {
            return reordered(gathered(own, group), group.size(), true);
          },
          [group = context_](const Tensor& all) {
            return scattered(reordered(all, group.size(), false), group);
          }};
}

data::Batch padded_to(data::Batch batch, int64_t size) {
  constexpr std::array<int32_t, 1> kFiller{};
  while (batch.size() < size) {
    batch.append(kFiller);
    batch.multiplicity.back() = 0;
  }
  if (!batch.dropout_keys.empty()) batch.dropout_keys.resize(batch.tokens.size());
  return batch;
}

Tensor all_gather_tokens(const Tensor& own, const comm::Group& tensor) {
  if (tensor.is_single_rank()) return own;
  return ops::record({own}, {gathered(own, tensor)}, false, [tensor](const Tensors& grads) {
    return Tensors{scattered(grads[0], tensor)};
  })[0];
}

Tensor reduce_scatter_tokens(const Tensor& all, const comm::Group& tensor) {
  if (tensor.is_single_rank()) return all;
  return ops::record({all}, {scattered(all, tensor)}, false, [tensor](const Tensors& grads) {
    return Tensors{gathered(grads[0], tensor)};
  })[0];
}

Tensor all_reduce_with_grad(const Tensor& own, const comm::Group& group) {
  const auto summed = [group](const Tensor& values) {
    Tensor sum = values.tensor_data().clone(at::MemoryFormat::Contiguous);
    group.all_reduce(sum);
    return sum;
  };
  return ops::record({own}, {summed(own)}, false,
                     [summed](const Tensors& grads) { return Tensors{summed(grads[0])}; })[0];
}

}  // namespace burnish::nn
