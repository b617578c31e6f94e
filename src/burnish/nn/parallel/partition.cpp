#include "burnish/nn/parallel/partition.h"

#include <cmath>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/nn/vision/vision_spec.h"

namespace burnish::nn {

ForwardMacs ForwardMacs::of(const DecoderSpec& model) {
  ForwardMacs costs = of(model.layers, model.hidden_size);
  costs.per_target = static_cast<double>(model.vocab_size * model.hidden_size) *
                     static_cast<double>(1 + model.num_mtp_layers());
  return costs;
}

ForwardMacs ForwardMacs::of(std::span<const LayerSpec> layers, int64_t width) {
  ForwardMacs costs;
  for (const LayerSpec& layer : layers) {
    const AttentionSpec& attention = layer.attention;
    const auto real = [](int64_t size) { return static_cast<double>(size); };
    const double sizes = real(attention.head_dim + attention.v_head_dim);
    // Latent attention is taken for its widened form, which is near enough to share work by.
    double inner = real(attention.num_heads + attention.num_kv_heads) * sizes +
                   (layer.mlp.gated ? 3 : 2) * real(layer.mlp.intermediate_size);
    if (layer.experts)
      inner += 3 * real(layer.experts->router.top_k * layer.experts->intermediate_size);
    costs.per_token += inner * real(width) + 3 * real(attention.state_size());
    // A window's cost does not grow with the document, and that of entries only by their number.
    const auto* compressor = attention.compressed && attention.compressed->compressor
                                 ? &*attention.compressed->compressor
                                 : nullptr;
    if (attention.is_recurrent() || (attention.compressed && compressor == nullptr)) continue;
    costs.per_pair +=
        real(attention.num_heads) * sizes / (compressor != nullptr ? compressor->compress_rate : 1);
  }
  return costs;
}

double ForwardMacs::document(int64_t tokens, int64_t targets) const {
  const auto length = static_cast<double>(tokens);
  return length * (per_token + per_pair * length / 2) + per_target * static_cast<double>(targets);
}

void require_layout(const DecoderSpec& model, const comm::ParallelDims& layout) {
  int64_t kv_heads = 0;
  int64_t narrowest = model.vocab_size;
  for (const LayerSpec& layer : model.layers) {
    kv_heads = std::gcd(kv_heads, layer.attention.num_kv_heads);
    if (layer.mlp.intermediate_size > 0)
      narrowest = std::min(narrowest, layer.mlp.intermediate_size);
  }
  const int64_t layers = model.num_hidden_layers();
  comm::ParallelDims fitted = layout;
  fitted.tp = comm::largest_divisor(std::gcd(kv_heads, layout.world_size / layout.pp / layout.cp),
                                    std::min(layout.tp, narrowest));
  fitted.pp = comm::largest_divisor(layout.pp, layers);
  fitted.virtual_stages = std::min(layout.virtual_stages, layers / fitted.pp);
  if (fitted.tp != layout.tp) {
    layout.reject_layout(
        formatted("The model's {} {} do not divide over {} tensor ranks", kv_heads,
                  model.layers[0].attention.compressed ? "groups of heads" : "key-value heads",
                  layout.tp),
        fitted);
  }
  if (const MoeSpec* experts = model.experts();
      experts != nullptr && experts->num_experts % (layout.tp * layout.ep) != 0) {
    fitted.tp = std::gcd(layout.tp, experts->num_experts);
    fitted.ep = std::gcd(layout.ep, experts->num_experts / fitted.tp);
    layout.reject_layout(
        formatted("The model's {} experts do not divide over {} tensor and expert ranks",
                  experts->num_experts, layout.tp * layout.ep),
        fitted);
  }
  if (layers < layout.pp * layout.virtual_stages) {
    layout.reject_layout(formatted("The model's {} layers are too few for {} pipeline chunks",
                                   layers, layout.pp * layout.virtual_stages),
                         fitted);
  }
}

void require_trained_layout(const DecoderSpec& model, const comm::ParallelDims& layout) {
  require_layout(model, layout);
  if (layout.ep == 1 || model.experts() != nullptr) return;
  comm::ParallelDims fitted = layout;
  fitted.ep = 1;
  layout.reject_layout("The model has no experts to spread", fitted);
}

std::vector<comm::Range> partition_layers(const DecoderSpec& model,
                                          const comm::ParallelDims& layout) {
  require_layout(model, layout);
  const ForwardMacs costs = ForwardMacs::of(model);
  const int64_t layers = std::ssize(model.layers);
  const int64_t count = layout.pp * layout.virtual_stages;
  const double each =
      static_cast<double>(layers) * (1 + costs.per_target / costs.per_token) / count;
  // The last chunk is settled first, and the others share what is left evenly.
  const int64_t last = count == 1
                           ? layers
                           : std::clamp<int64_t>(layers - std::llround(each * (count - 1)),
                                                 1 + model.num_mtp_layers(), layers - count + 1);
  std::vector<comm::Range> chunks;
  for (int64_t chunk = 0; chunk + 1 < count; ++chunk)
    chunks.push_back(comm::Range::partition(layers - last, chunk, count - 1));
  chunks.push_back({layers - last, last});
  if (model.vision && count > 1 && std::ssize(model.vision->outputs) > chunks[0].size + 1) {
    comm::ParallelDims fitted = layout;
    fitted.pp = fitted.virtual_stages = 1;
    layout.reject_layout(
        formatted("The vision tower feeds the first {} layers, which must be in one "
                  "pipeline chunk",
                  model.vision->outputs.size() - 1),
        fitted);
  }
  return chunks;
}

}  // namespace burnish::nn
