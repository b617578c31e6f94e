#include "burnish/nn/stages.h"

#include <cmath>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/nn/vision_spec.h"

namespace burnish::nn {

Costs Costs::of(const DecoderSpec& model) {
  Costs costs = of(model.layers, model.width);
  costs.target = static_cast<double>(model.vocab_size * model.width) *
                 static_cast<double>(1 + model.predictors());
  return costs;
}

Costs Costs::of(std::span<const LayerSpec> layers, int64_t width) {
  Costs costs;
  for (const LayerSpec& layer : layers) {
    const AttentionSpec& attention = layer.attention;
    const auto real = [](int64_t size) { return static_cast<double>(size); };
    const double sizes = real(attention.head_dim + attention.value_dim);
    // Latent attention is taken for its widened form, which is near enough to share work by.
    double inner = real(attention.heads + attention.kv_heads) * sizes +
                   (layer.mlp.gated ? 3 : 2) * real(layer.mlp.width);
    if (layer.experts) inner += 3 * real(layer.experts->router.top_k * layer.experts->width);
    costs.token += inner * real(width) + 3 * real(attention.state_size());
    // A window's cost does not grow with the document, and that of entries only by their number.
    const auto* compressor = attention.compressed && attention.compressed->compressor
                                 ? &*attention.compressed->compressor
                                 : nullptr;
    if (attention.is_recurrent() || (attention.compressed && compressor == nullptr)) continue;
    costs.pair += real(attention.heads) * sizes / (compressor != nullptr ? compressor->rate : 1);
  }
  return costs;
}

double Costs::document(int64_t tokens, int64_t targets) const {
  const auto length = static_cast<double>(tokens);
  return length * (token + pair * length / 2) + target * static_cast<double>(targets);
}

void require_layout(const DecoderSpec& model, const comm::Layout& layout) {
  int64_t kv_heads = 0;
  int64_t narrowest = model.vocab_size;
  for (const LayerSpec& layer : model.layers) {
    kv_heads = std::gcd(kv_heads, layer.attention.kv_heads);
    if (layer.mlp.width > 0) narrowest = std::min(narrowest, layer.mlp.width);
  }
  const int64_t layers = model.trunk();
  comm::Layout fitted = layout;
  fitted.tensor =
      comm::divisor_within(std::gcd(kv_heads, layout.ranks / layout.pipeline / layout.context),
                           std::min(layout.tensor, narrowest));
  fitted.pipeline = comm::divisor_within(layout.pipeline, layers);
  fitted.chunks = std::min(layout.chunks, layers / fitted.pipeline);
  if (fitted.tensor != layout.tensor) {
    layout.refuse(
        formatted("The model's {} {} do not divide over {} tensor ranks", kv_heads,
                  model.layers[0].attention.compressed ? "groups of heads" : "key-value heads",
                  layout.tensor),
        fitted);
  }
  if (const ExpertsSpec* experts = model.experts();
      experts != nullptr && experts->count % (layout.tensor * layout.expert) != 0) {
    fitted.tensor = std::gcd(layout.tensor, experts->count);
    fitted.expert = std::gcd(layout.expert, experts->count / fitted.tensor);
    layout.refuse(formatted("The model's {} experts do not divide over {} tensor and expert ranks",
                            experts->count, layout.tensor * layout.expert),
                  fitted);
  }
  if (layers < layout.pipeline * layout.chunks) {
    layout.refuse(formatted("The model's {} layers are too few for {} pipeline chunks", layers,
                            layout.pipeline * layout.chunks),
                  fitted);
  }
}

void require_trained_layout(const DecoderSpec& model, const comm::Layout& layout) {
  require_layout(model, layout);
  if (layout.expert == 1 || model.experts() != nullptr) return;
  comm::Layout fitted = layout;
  fitted.expert = 1;
  layout.refuse("The model has no experts to spread", fitted);
}

std::vector<comm::Range> cut_into_chunks(const DecoderSpec& model, const comm::Layout& layout) {
  require_layout(model, layout);
  const Costs costs = Costs::of(model);
  const int64_t layers = std::ssize(model.layers);
  const int64_t count = layout.pipeline * layout.chunks;
  const double each = static_cast<double>(layers) * (1 + costs.target / costs.token) / count;
  // The last chunk is settled first, and the others share what is left evenly.
  const int64_t last = count == 1 ? layers
                                  : std::clamp<int64_t>(layers - std::llround(each * (count - 1)),
                                                        1 + model.predictors(), layers - count + 1);
  std::vector<comm::Range> chunks;
  for (int64_t chunk = 0; chunk + 1 < count; ++chunk)
    chunks.push_back(comm::Range::of(layers - last, chunk, count - 1));
  chunks.push_back({layers - last, last});
  if (model.vision && count > 1 && std::ssize(model.vision->taps) > chunks[0].size + 1) {
    comm::Layout fitted = layout;
    fitted.pipeline = fitted.chunks = 1;
    layout.refuse(formatted("The vision tower feeds the first {} layers, which must be in one "
                            "pipeline chunk",
                            model.vision->taps.size() - 1),
                  fitted);
  }
  return chunks;
}

}  // namespace burnish::nn
