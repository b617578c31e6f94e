#include "burnish/nn/parallel/partition.h"

#include <cmath>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/nn/attention/mixer_kind.h"
#include "burnish/nn/vision/vision_spec.h"

namespace burnish::nn {

ForwardMacs ForwardMacs::of(const DecoderSpec& model) {
  ForwardMacs costs = of(model.layers, model.hidden_size);
  costs.per_target = static_cast<double>(model.vocab_size * model.hidden_size) *
                     static_cast<double>(1 + model.num_mtp_layers());
  return costs;
}

ForwardMacs ForwardMacs::of(std::span<const LayerSpec> layers, int64_t hidden_size) {
  ForwardMacs costs;
  for (const LayerSpec& layer : layers) {
    const AttentionSpec& attention = layer.attention;
    // MLA is counted in its expanded form, which is close enough for load balancing.
    const double projections = 1.0 * (attention.num_heads + attention.num_kv_heads) *
                               (attention.head_dim + attention.v_head_dim) * hidden_size;
    const double feed_forward =
        layer.mlp.macs(hidden_size) + (layer.experts ? layer.experts->macs(hidden_size) : 0);
    costs.per_token += projections + feed_forward + 3.0 * attention.state_size();
    costs.per_pair += attention.kind().macs_per_pair(attention);
  }
  return costs;
}

double ForwardMacs::document(int64_t tokens, int64_t targets) const {
  const auto length = static_cast<double>(tokens);
  return length * (per_token + per_pair * length / 2) + per_target * static_cast<double>(targets);
}

void check_parallel_dims(const DecoderSpec& model, const comm::ParallelDims& dims) {
  int64_t kv_heads = 0;
  int64_t smallest_dim = model.vocab_size;
  for (const LayerSpec& layer : model.layers) {
    kv_heads = std::gcd(kv_heads, layer.attention.num_kv_heads);
    if (layer.mlp.intermediate_size > 0)
      smallest_dim = std::min(smallest_dim, layer.mlp.intermediate_size);
  }
  const int64_t layers = model.num_hidden_layers();
  comm::ParallelDims suggested = dims;
  suggested.tp = comm::largest_divisor(std::gcd(kv_heads, dims.world_size / dims.pp / dims.cp),
                                       std::min(dims.tp, smallest_dim));
  suggested.pp = comm::largest_divisor(dims.pp, layers);
  suggested.virtual_stages = std::min(dims.virtual_stages, layers / suggested.pp);
  if (suggested.tp != dims.tp) {
    dims.reject_layout(
        formatted("The model's {} {} do not divide over {} tensor ranks", kv_heads,
                  model.layers[0].attention.compressed ? "groups of heads" : "key-value heads",
                  dims.tp),
        suggested);
  }
  if (const MoeSpec* experts = model.experts();
      experts != nullptr && experts->num_experts % (dims.tp * dims.ep) != 0) {
    suggested.tp = std::gcd(dims.tp, experts->num_experts);
    suggested.ep = std::gcd(dims.ep, experts->num_experts / suggested.tp);
    dims.reject_layout(
        formatted("The model's {} experts do not divide over {} tensor and expert ranks",
                  experts->num_experts, dims.tp * dims.ep),
        suggested);
  }
  if (layers < dims.pp * dims.virtual_stages) {
    dims.reject_layout(formatted("The model's {} layers are too few for {} pipeline chunks", layers,
                                 dims.pp * dims.virtual_stages),
                       suggested);
  }
}

void check_training_parallel_dims(const DecoderSpec& model, const comm::ParallelDims& dims) {
  check_parallel_dims(model, dims);
  if (dims.ep == 1 || model.experts() != nullptr) return;
  comm::ParallelDims suggested = dims;
  suggested.ep = 1;
  dims.reject_layout("Expert parallelism needs an MoE model, but the model has no experts",
                     suggested);
}

std::vector<comm::Range> partition_layers(const DecoderSpec& model,
                                          const comm::ParallelDims& dims) {
  check_parallel_dims(model, dims);
  const ForwardMacs costs = ForwardMacs::of(model);
  const int64_t layers = std::ssize(model.layers);
  const int64_t count = dims.pp * dims.virtual_stages;
  const double each =
      static_cast<double>(layers) * (1 + costs.per_target / costs.per_token) / count;
  // Size the last chunk first. The others split the rest evenly.
  const int64_t last = count == 1
                           ? layers
                           : std::clamp<int64_t>(layers - std::llround(each * (count - 1)),
                                                 1 + model.num_mtp_layers(), layers - count + 1);
  std::vector<comm::Range> chunks;
  for (int64_t chunk = 0; chunk + 1 < count; ++chunk)
    chunks.push_back(comm::Range::partition(layers - last, chunk, count - 1));
  chunks.push_back({layers - last, last});
  if (model.vision && count > 1 && std::ssize(model.vision->outputs) > chunks[0].size + 1) {
    comm::ParallelDims suggested = dims;
    suggested.pp = suggested.virtual_stages = 1;
    dims.reject_layout(formatted("The vision tower feeds the first {} layers, which must be in one "
                                 "pipeline chunk",
                                 model.vision->outputs.size() - 1),
                       suggested);
  }
  return chunks;
}

}  // namespace burnish::nn
