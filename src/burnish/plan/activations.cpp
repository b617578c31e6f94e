// What each block of nn keeps for its backward pass.

#include <algorithm>

#include "burnish/plan/job.h"

namespace burnish::plan {
namespace {

/// Apart from its input and its result.
double saved_by_mixer(const nn::AttentionSpec& spec, double element,
                      const comm::ParallelDims& layout) {
  const double heads = 1.0 * spec.num_heads / layout.tp;
  const double kv_heads = 1.0 * spec.num_kv_heads / layout.tp;
  const auto key = static_cast<double>(spec.head_dim);
  const auto value = static_cast<double>(spec.v_head_dim);
  const auto context = static_cast<double>(layout.cp);
  const double picks = spec.indexer ? 4.0 * spec.indexer->top_k : 0;
  if (spec.gated_delta_net) {
    const double keys = kv_heads * key;
    const double values = heads * value;
    return ((8 * keys + 3 * values) * element + 4 * values) * context +
           (2 * keys + 4 * values) * element;
  }
  if (spec.lightning) return heads * key * ((3 * element + 4) * context + 7 * element);
  if (const auto& own = spec.compressed) {
    const double keys = 3 * key + (own->compressor ? own->compressor->cache_width() : 0);
    return 4.0 * spec.window.size + picks +
           element * (2.0 * own->q_lora_rank + 4 * heads * key + keys * context);
  }
  if (const auto& own = spec.mla) {
    const double each_head = 2 * key + (spec.indexer ? 4.0 * own->kv_lora_rank : value);
    return (2.0 * (own->q_lora_rank + own->kv_lora_rank) + heads * each_head) * element + picks;
  }
  return ((heads * key + kv_heads * (key + value)) * (spec.qk_norm ? 2 : 1) +
          (spec.output_gate ? 2 * heads * key : 0)) *
         element;
}

}  // namespace

SavedBytes SavedBytes::of(const nn::LayerSpec& layer, int64_t width, double element_bytes,
                          const comm::ParallelDims& layout, bool trains) {
  const auto tensor = static_cast<double>(layout.tp);
  const auto stream = static_cast<double>(width);
  const double inputs = trains ? 1 : 0;
  const nn::MlpSpec& mlp = layer.mlp;
  SavedBytes saved;
  saved.mlp = element_bytes * mlp.intermediate_size / tensor *
              ((mlp.gated ? 2 : 1) + inputs + (mlp.shared_expert_gate.empty() ? 0 : 1));
  if (const auto& experts = layer.experts) {
    const auto top_k = static_cast<double>(experts->router.top_k);
    const double arrivals = std::min(top_k, static_cast<double>(layout.ep));
    saved.mlp +=
        element_bytes * (2 * top_k * experts->intermediate_size + arrivals * stream) / tensor +
        4 * (stream + 2.0 * experts->num_experts);
  }
  // Between the blocks, each tensor rank has only its share of the tokens.
  const nn::ResidualBranchSpec& branch = layer.mlp_branch;
  const double streams = 1 + (branch.hyper_connection ? branch.hyper_connection->num_streams : 0);
  const double outputs = branch.post_norm || branch.hyper_connection ? 2 : 0;
  saved.rest = (2 * streams * 4 + outputs * element_bytes) * stream / tensor +
               ((1 + inputs) * stream + layer.attention.output_size() / tensor) * element_bytes +
               saved_by_mixer(layer.attention, element_bytes, layout);
  return saved;
}

}  // namespace burnish::plan
