#include "burnish/nn/attention/indexer.h"

#include <algorithm>
#include <cmath>

#include "burnish/ops/attention/sparse_attention.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

Indexer::Indexer(Parameters& parameters, const IndexerSpec& spec, int64_t width, int64_t query_rank,
                 int64_t layer, int64_t column)
    : num_heads_(spec.num_heads),
      top_k_(spec.top_k),
      query_(parameters, spec.q_b_proj, query_rank, {spec.num_heads * spec.keys.rope.head_dim}),
      weights_(parameters, spec.weights_proj, width, {spec.num_heads}),
      keys_(parameters, spec.keys, width, layer, column) {}

Indexer Indexer::make(Parameters& parameters, const IndexerSpec& spec, int64_t width,
                      int64_t query_rank, int64_t layer, int64_t column) {
  for (FlatBuffer* group : parameters.all()) group->set_frozen(true);
  Indexer indexer(parameters, spec, width, query_rank, layer, column);
  for (FlatBuffer* group : parameters.all()) group->set_frozen(false);
  return indexer;
}

Tensor Indexer::select(const Tensor& x, const Tensor& narrow, const Tensor& angles,
                       ForwardContext ctx) const {
  const SlotMapping& lineage = ctx.mixer->slot_mapping;
  const int64_t rate = keys_.spec().compress_rate;
  const ops::NoGrad no_grad;
  ctx.fp8 = {};
  // Later tokens may need what is cached now.
  const bool makes_keys = is_selective(ctx) || ctx.mixer->cache != nullptr;
  const Tensor keys = makes_keys ? keys_.compress(x, angles, ctx) : Tensor();
  if (!is_selective(ctx)) return lineage.block_ends(rate);

  const int64_t most_scores = int64_t{1} << (x.is_cpu() ? 22 : 27);
  const Tensor chosen = ops::empty({x.size(0), top_k_}, x.options().dtype(at::kInt)).fill_(-1);
  const Tensor q = ops::rope(query_.forward(narrow, ctx), angles, num_heads_, keys_.spec().rope);
  const Tensor weights = weights_.forward(x, ctx);
  for (const comm::Range& run : lineage.runs()) {
    const int64_t most = (lineage.position(run.end() - 1) + 1) / rate;
    if (most == 0) continue;
    const Tensor ends = lineage.end_positions(rate, most);
    const Tensor own =
        most > top_k_ ? keys.index_select(0, lineage.slots(ends, {run.end() - 1, 1})[0]) : Tensor();
    const int64_t step = std::max<int64_t>(most_scores / (num_heads_ * most), 4);
    for (int64_t first = run.first; first < run.end(); first += step) {
      const comm::Range tile = run.intersect({first, step});
      const auto part = [&](const Tensor& all) { return all.narrow(0, tile.first, tile.size); };
      const int64_t count = (lineage.position(tile.end() - 1) + 1) / rate;
      Tensor slots = lineage.slots(ends.narrow(0, 0, count), tile);
      if (count > top_k_) {
        const Tensor scores = ops::index_scores(part(q), part(weights), own.narrow(0, 0, count))
                                  .masked_fill_(slots.lt(0), -INFINITY);
        slots = slots.gather(1, std::get<1>(scores.topk(top_k_, 1, true, false)));
      }
      part(chosen).narrow(1, 0, slots.size(1)).copy_(slots);
    }
  }
  return chosen;
}

}  // namespace burnish::nn
