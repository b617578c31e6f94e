#include "burnish/plan/cost_model.h"

#include <algorithm>
#include <cmath>

#include "burnish/ops/attention/attention.h"

namespace burnish::plan {
namespace {

/// How often bytes cross the memory bus, beyond what the measured rate of products includes.
struct Traffic {
  double weights;   // in each product
  double operands;  // likewise
  double forward;   // saved activations, in that pass
  double backward;
  double logits;    // in bytes for each
  double adapters;  // an adapter's inputs and outputs, in a forward pass
  double codes;     // in bytes for each weight that is expanded
  double edge;      // the keys that a query meets for nothing, at a tile's edge
};
// Those of the CPU are fitted to the calibration runs of benchmarks/planning.py. Its kernels pack
// the weights, and its exponentials take longer than their bytes do.
constexpr Traffic kOnCpu{2, 1, 3, 3.5, 24, 4, 4, 32};
constexpr Traffic kOnGpu{1, 0, 2, 3, 20, 2, 4, 64};

/// A twin writes each score out, and reads it again, several times in fp32.
constexpr double kTwinScoreBytes = 40;
/// On a GPU, plain ops scale and cast both operands of an FP8 product, and copy its result. These
/// are the means over a layer's three products: bytes for each activation and weight, and launches.
constexpr double kFp8ActivationBytes = 10;
constexpr double kFp8WeightBytes = 9;
constexpr double kFp8Calls = 24;
/// With few rows, a CPU's products are this much slower than with many.
constexpr double kFewRows = 1.35;

const Traffic& traffic_on(const Hardware& hardware) {
  return hardware.device.is_cpu() ? kOnCpu : kOnGpu;
}

/// Linear maps, as one rank meets them.
struct Maps {
  double used = 0;  // the weights that each token meets
  double read = 0;  // and that any does
  double edges = 0;
  double count = 0;
  bool takes_fp8 = true;
};

ForwardBackward products(const CostModel& on, const Maps& maps, double tokens, bool trains,
                         bool is_coded) {
  const Traffic& traffic = traffic_on(on.hardware);
  const double element = on.job.element_bytes();
  const bool in_fp8 = on.job.fp8 && maps.takes_fp8;
  const double gain = in_fp8 ? on.hardware.fp8_speedup : 1;
  OpCost one{2 * tokens * maps.used / gain, 0,
             maps.read * (traffic.weights * element + (is_coded ? traffic.codes : 0)) +
                 tokens * maps.edges * traffic.operands * element,
             maps.count};
  if (in_fp8 && !on.hardware.device.is_cpu()) {
    one += {.bytes = tokens * maps.edges * kFp8ActivationBytes + maps.read * kFp8WeightBytes,
            .launches = maps.count * kFp8Calls};
  }
  if (!trains) return {one, one};
  // A weight's gradient is read and written. Narrow ones go through an fp32 piece.
  const double sums = on.job.optimizer.grad_dtype == at::kFloat ? 8 : 12;
  return {one, 2 * one + OpCost{.bytes = maps.read * (sums - traffic.weights * element)}};
}

/// The keys that a query sees on average, in a causal document.
double keys_seen(const nn::AttentionSpec& spec, double length) {
  const auto within = [&](double most) {
    return most > 0 && most < length ? most - most * most / (2 * length) : length / 2;
  };
  const auto window = static_cast<double>(spec.window.size);
  const double picks = spec.indexer ? static_cast<double>(spec.indexer->top_k) : 0;
  if (!spec.compressed)
    return spec.window.chunked ? std::min(window, length) / 2
                               : within(spec.indexer ? picks : window);
  const auto& compressor = spec.compressed->compressor;
  return within(window) +
         (compressor ? within(picks * compressor->compress_rate) / compressor->compress_rate : 0);
}

/// The operations of a forward pass, for each token.
double mixing_of(const nn::AttentionSpec& spec, double keys) {
  // A scan reads and writes its state several times for each token.
  if (spec.is_recurrent()) return 10.0 * spec.num_heads * spec.head_dim * spec.v_head_dim;
  return 2 * keys * static_cast<double>(spec.num_heads * (spec.head_dim + spec.v_head_dim));
}

Maps experts_of(const nn::LayerSpec& layer, const MatrixCounts& weights, int64_t width,
                const comm::ParallelDims& layout, double tokens) {
  if (!layer.experts) return {};
  const nn::MoeSpec& spec = *layer.experts;
  const auto top_k = static_cast<double>(spec.router.top_k);
  const double touched = 1 - std::pow(1 - top_k / spec.num_experts, tokens * layout.ep);
  const double ranks = static_cast<double>(layout.tp * layout.ep);
  return {3 * top_k * spec.intermediate_size * width / layout.tp,
          touched * (weights.experts + weights.quantized_experts) / ranks,
          top_k * (4.0 * width + 4.0 * spec.intermediate_size) / layout.tp, 4};
}

struct Halves {
  ForwardBackward mixing;
  ForwardBackward feeding;
};

Halves halves_of(const CostModel& on, const nn::LayerSpec& layer, const MatrixCounts& weights,
                 int64_t width, const SavedBytes& saved, double tokens, double keys, bool trains) {
  const Traffic& traffic = traffic_on(on.hardware);
  const auto tensor = static_cast<double>(on.layout.tp);
  const bool is_coded = weights.quantized > 0;
  const double dense = weights.dense_per_rank(on.layout) + weights.quantized;
  const double mlp = (layer.mlp.gated ? 3.0 : 2.0) * layer.mlp.intermediate_size * width / tensor;
  const double share = mlp / dense;
  const Maps experts = experts_of(layer, weights, width, on.layout, tokens);
  const double edges = weights.io_features / tensor;
  Halves halves{products(on, {dense - mlp, dense - mlp, edges * (1 - share), weights.count}, tokens,
                         trains, is_coded),
                products(on,
                         {mlp + experts.used, mlp + experts.read, edges * share + experts.edges,
                          experts.count},
                         tokens, trains, is_coded)};
  const auto add_pointwise = [&](ForwardBackward& half, double bytes, double calls) {
    half.forward += {.bytes = tokens * bytes * traffic.forward, .launches = calls};
    half.backward += {.bytes = tokens * bytes * traffic.backward, .launches = 2 * calls};
  };
  add_pointwise(halves.mixing, saved.rest, 6);
  add_pointwise(halves.feeding, saved.mlp, layer.experts ? 16 : 2);
  const nn::AttentionSpec& mixer = layer.attention;
  OpCost attending{.attention_flops = tokens * mixing_of(mixer, keys + traffic.edge) / tensor};
  if (on.job.fallbacks.applies_to(mixer, on.job.device) && !mixer.is_recurrent())
    attending.bytes =
        kTwinScoreBytes * tokens * (keys + ops::kTileQueries / 2.0) * mixer.num_heads / tensor;
  halves.mixing.forward += attending;
  halves.mixing.backward += 2.5 * attending;
  return halves;
}

/// Of all the model's adapters.
ForwardBackward adapting(const CostModel& on, double tokens) {
  const ParameterCounts& model = on.model;
  const double element = on.job.element_bytes();
  const OpCost one{2 * tokens * model.adapter_macs, 0,
                   tokens * model.adapters.io_features * element * traffic_on(on.hardware).adapters,
                   model.adapters.count};
  return {one, 2 * one};
}

}  // namespace

OpCost& OpCost::operator+=(const OpCost& other) {
  for (double OpCost::* part :
       {&OpCost::matmul_flops, &OpCost::attention_flops, &OpCost::bytes, &OpCost::launches})
    this->*part += other.*part;
  return *this;
}

double OpCost::seconds(const Hardware& hardware) const {
  const doctor::Throughput& rates = hardware.throughput;
  const double work = matmul_flops / rates.matmul_flops + attention_flops / rates.attention_flops +
                      bytes / rates.memory_bandwidth;
  // A GPU works while the host starts the next kernels.
  return hardware.device.is_cpu() ? work + launches * rates.launch_seconds
                                  : std::max(work, launches * rates.launch_seconds);
}

ForwardBackward CostModel::layer(int64_t index, const RankBatch& portion, const SavedBytes& saved,
                                 const nn::Recompute& recompute, OpCost& again) const {
  const nn::LayerSpec& spec = model.spec.layers[index];
  const auto halves = [&](double tokens) {
    return halves_of(*this, spec, model.layers[index], model.spec.hidden_size, saved, tokens,
                     keys_seen(spec.attention, portion.length), model.trains_language());
  };
  auto [mixing, feeding] = halves(portion.tokens);
  const bool is_last = index + 1 == std::ssize(model.layers);
  if (is_last && layout.tp == 1) feeding = halves(portion.targets).feeding;
  if (model.has_adapters()) {
    const ForwardBackward all = adapting(*this, portion.tokens);
    const double share = 1.0 / std::ssize(model.layers);
    mixing.forward += share * all.forward;
    mixing.backward += share * all.backward;
  }
  // An MLP's last product is not needed for its gradient.
  if (!is_last && index < recompute.mlps)
    again += (spec.mlp.gated ? 2.0 / 3 : 0.5) * feeding.forward;
  if (!is_last && index < recompute.layers) again += mixing.forward;
  return {mixing.forward + feeding.forward, mixing.backward + feeding.backward};
}

ForwardBackward CostModel::head(double targets) const {
  const double classes = model.spec.is_classifier ? 1 : 1.0 * model.spec.vocab_size / layout.tp;
  const double weights = classes * model.spec.hidden_size;
  const double chunks = std::max(std::ceil(4 * targets * classes / job.logit_chunk_bytes()), 1.0);
  const ForwardBackward one =
      products(*this, {weights, weights, 1.0 * model.spec.hidden_size, 2, /*takes_fp8=*/false},
               targets / chunks, model.trains_language(), false);
  const OpCost scoring{.bytes = targets * classes * traffic_on(hardware).logits / 2};
  return {chunks * one.forward + scoring, chunks * one.backward + scoring};
}

ForwardBackward CostModel::vision(double patches, double pairs, int64_t recomputed,
                                  OpCost& again) const {
  const nn::VisionSpec& spec = *model.spec.vision;
  const comm::ParallelDims uncut;
  const CostModel whole{job, hardware, model, uncut};
  const double layers = static_cast<double>(spec.layers.size());
  const MatrixCounts each{.replicated = model.tower.total() / layers,
                          .io_features = model.tower.io_features / layers,
                          .count = model.tower.count / layers};
  const double joined = static_cast<double>(spec.spatial_merge_size * spec.spatial_merge_size);
  const double size = model.projector.total();
  ForwardBackward all =
      products(whole, {size, size, model.projector.io_features, model.projector.count},
               patches / joined, model.projector_has_grad && !model.has_adapters(), false);
  for (int64_t index = 0; index < std::ssize(spec.layers); ++index) {
    const nn::LayerSpec& layer = spec.layers[index];
    const auto window = static_cast<double>(layer.attention.window.size);
    const double keys = std::min(pairs / patches, window > 0 ? window * window * joined : INFINITY);
    const auto [mixing, feeding] =
        halves_of(whole, layer, each, spec.hidden_size,
                  SavedBytes::of(layer, spec.hidden_size, job.element_bytes(), uncut, true),
                  patches, keys, !model.has_adapters());
    all.forward += mixing.forward + feeding.forward;
    if (!model.tower_has_grad) continue;
    all.backward += mixing.backward + feeding.backward;
    if (index < recomputed) again += mixing.forward + 0.5 * feeding.forward;
  }
  return all;
}

OpCost CostModel::prefill(const RankBatch& portion) const {
  OpCost all = head(portion.targets).forward;
  OpCost unused;
  for (int64_t index = 0; index < model.spec.num_hidden_layers(); ++index) {
    const SavedBytes saved = SavedBytes::of(model.spec.layers[index], model.spec.hidden_size,
                                            job.element_bytes(), layout, true);
    all += layer(index, portion, saved, {}, unused).forward;
  }
  return all;
}

OpCost CostModel::decode_step(double rows, double cached) const {
  const double element = job.element_bytes();
  const double head = 1.0 * model.spec.vocab_size * model.spec.hidden_size;
  // Sampling sorts or sums each row's logits.
  OpCost all{2 * rows * head, 0, head * element + 40 * rows * model.spec.vocab_size, 20};
  for (int64_t index = 0; index < model.spec.num_hidden_layers(); ++index) {
    const nn::LayerSpec& layer = model.spec.layers[index];
    const MatrixCounts& weights = model.layers[index];
    const Maps experts = experts_of(layer, weights, model.spec.hidden_size, layout, rows);
    const double dense = weights.tensor_sharded + weights.replicated + weights.quantized;
    all += {2 * rows * (dense + experts.used), rows * mixing_of(layer.attention, cached / rows),
            (dense + experts.read + cached * layer.attention.cache_width()) * element +
                8 * rows * layer.attention.state_size(),
            weights.count + experts.count + 8};
  }
  if (hardware.device.is_cpu()) all.matmul_flops *= kFewRows;
  return all + adapting(*this, rows).forward;
}

}  // namespace burnish::plan
