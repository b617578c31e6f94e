// What each block of nn keeps for its backward pass.

#include <algorithm>

#include "burnish/plan/job.h"

namespace burnish::plan {
namespace {

/// Apart from its input and its result.
double saved_by_mixer(const nn::AttentionSpec& spec, double element, const comm::Layout& layout) {
  const double heads = 1.0 * spec.heads / layout.tensor;
  const double kv_heads = 1.0 * spec.kv_heads / layout.tensor;
  const auto key = static_cast<double>(spec.head_dim);
  const auto value = static_cast<double>(spec.value_dim);
  const auto context = static_cast<double>(layout.context);
  const double picks = spec.indexer ? 4.0 * spec.indexer->top_k : 0;
  if (spec.delta) {
    const double keys = kv_heads * key;
    const double values = heads * value;
    return ((8 * keys + 3 * values) * element + 4 * values) * context +
           (2 * keys + 4 * values) * element;
  }
  if (spec.fading) return heads * key * ((3 * element + 4) * context + 7 * element);
  if (const auto& own = spec.compressed) {
    const double keys = 3 * key + (own->compressor ? own->compressor->cache_width() : 0);
    return 4.0 * spec.reach.window + picks +
           element * (2.0 * own->query_rank + 4 * heads * key + keys * context);
  }
  if (const auto& own = spec.latent) {
    const double each_head = 2 * key + (spec.indexer ? 4.0 * own->rank : value);
    return (2.0 * (own->query_rank + own->rank) + heads * each_head) * element + picks;
  }
  return ((heads * key + kv_heads * (key + value)) * (spec.norms ? 2 : 1) +
          (spec.gated ? 2 * heads * key : 0)) *
         element;
}

}  // namespace

Saved Saved::by(const nn::LayerSpec& layer, int64_t width, double element_bytes,
                const comm::Layout& layout, bool trains) {
  const auto tensor = static_cast<double>(layout.tensor);
  const auto stream = static_cast<double>(width);
  const double inputs = trains ? 1 : 0;
  const nn::MlpSpec& mlp = layer.mlp;
  Saved saved;
  saved.mlp = element_bytes * mlp.width / tensor *
              ((mlp.gated ? 2 : 1) + inputs + (mlp.share.empty() ? 0 : 1));
  if (const auto& experts = layer.experts) {
    const auto top_k = static_cast<double>(experts->router.top_k);
    const double arrivals = std::min(top_k, static_cast<double>(layout.expert));
    saved.mlp += element_bytes * (2 * top_k * experts->width + arrivals * stream) / tensor +
                 4 * (stream + 2.0 * experts->count);
  }
  // Between the blocks, each tensor rank has only its share of the tokens.
  const nn::BranchSpec& branch = layer.mlp_branch;
  const double streams = 1 + (branch.hyper ? branch.hyper->streams : 0);
  const double outputs = branch.after || branch.hyper ? 2 : 0;
  saved.others = (2 * streams * 4 + outputs * element_bytes) * stream / tensor +
                 ((1 + inputs) * stream + layer.attention.mixed_width() / tensor) * element_bytes +
                 saved_by_mixer(layer.attention, element_bytes, layout);
  return saved;
}

}  // namespace burnish::plan
