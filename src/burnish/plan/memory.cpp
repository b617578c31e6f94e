#include "burnish/plan/memory.h"

#include <algorithm>
#include <cmath>

#include "burnish/generate/generate.h"
#include "burnish/ops/attention/attention.h"
#include "burnish/ops/runtime/gradient.h"

namespace burnish::plan {
namespace {

using optim::OptimizerOptions;
using Stage = ShardedJob::Stage;

/// A twin that is at work holds this many fp32 temporaries of its input's size.
constexpr double kTemporaries = 6;

double weight_bytes(const ShardedJob& run, const Stage& stage) {
  const ParameterCounts& model = run.job().model;
  const comm::ParallelDims& layout = run.layout();
  const bool is_sharded = layout.zero_stage == 3;
  const double floats = stage.dense / (is_sharded ? layout.zero_shards : 1) +
                        stage.experts / (is_sharded ? layout.expert_zero_shards() : 1) +
                        stage.adapters +
                        (stage.is_first ? model.tower.total() + model.projector.total() : 0);
  return floats * run.job().element_bytes() + stage.quantized * model.quantized_element_bytes +
         4 * (model.vectors + model.adapter_vectors) / layout.pp;
}

/// Of a model that is laid out as the job's own is.
double other_model_bytes(const ShardedJob& run, const std::optional<ParameterCounts>& model) {
  if (!model) return 0;
  const comm::ParallelDims& layout = run.layout();
  double floats = model->embedding.total() + model->head.total();
  double codes = 0;
  for (const MatrixCounts& layer : model->layers) {
    floats += layer.tensor_sharded + layer.replicated + layer.experts / layout.ep;
    codes += layer.quantized + layer.quantized_experts;
  }
  floats /= layout.tp * (layout.zero_stage == 3 ? layout.zero_shards : 1);
  return (floats * run.job().element_bytes() + codes * model->quantized_element_bytes) / layout.pp;
}

/// Returns what the optimizer's step needs besides.
double add_state(const ShardedJob& run, const Stage& stage, Memory& memory) {
  const Job& job = run.job();
  const ParameterCounts& model = job.model;
  const comm::ParallelDims& layout = run.layout();
  const OptimizerOptions& options = job.optimizer;
  const bool trains = model.trains_language();
  const double own = run.optimized_elements(stage);
  const double unsharded = stage.adapters + (stage.is_first ? model.trainable_vision() : 0);
  const double whole = unsharded + (trains ? stage.dense + stage.experts : 0);
  const double vectors = (model.has_adapters() ? model.adapter_vectors : model.vectors) / layout.pp;
  const double held =
      layout.zero_stage >= 2 ? own + unsharded - unsharded / layout.zero_shards : whole;
  memory.gradients = held * job.gradient_bytes() + 4 * vectors;

  // ZeRO has the unit at work, and another that is on its way. A table is never beside its like.
  const double layer =
      stage.layers.empty() ? 0 : (stage.dense - stage.embeddings) / std::ssize(stage.layers);
  const double in_flight = stage.largest_unit + std::min(stage.largest_unit, 2 * layer) +
                           (layout.expert_zero_shards() > 1 ? 2 * stage.largest_experts : 0);
  if (layout.zero_stage >= 2 && trains) memory.gathered += in_flight * job.gradient_bytes();
  if (layout.zero_stage == 3) memory.gathered += in_flight * job.element_bytes();

  const bool is_muon = options.kind == OptimizerOptions::kMuon;
  const bool is_coded = options.kind == OptimizerOptions::kAdamW8Bit;
  const auto form = is_coded ? optim::MomentBuffer::kQuantized : optim::MomentBuffer::kFp32;
  const double moments = is_muon ? own + (trains ? stage.embeddings : 0) : 2 * own;
  double state =
      static_cast<double>(optim::MomentBuffer::bytes(std::llround(moments), form)) + 8 * vectors;
  const bool leaves = options.offload.is_off_device(job.device);
  // torch rounds pinned memory up to a power of two.
  if (leaves && options.offload.target == optim::Offload::kHost)
    state = std::exp2(std::ceil(std::log2(state)));
  (leaves ? memory.offloaded : memory.optimizer) = state;
  memory.optimizer += own * ops::MasterWeight::remainder_bytes(job.dtype);
  if (job.stats.workload.copies_weights)
    memory.other_models +=
        whole * job.element_bytes() / (layout.zero_stage == 3 && trains ? layout.zero_shards : 1);

  const bool in_pieces = leaves || is_coded || options.grad_dtype != at::kFloat;
  const auto piece = static_cast<double>(ops::upcast_chunk_elements(job.device));
  return std::max(in_pieces ? 16 * std::min(own, piece) : 0,
                  is_muon ? 32 * (trains ? stage.largest_matrix : model.adapters.largest) : 0);
}

/// For each token.
double twin_bytes(const Job& job) {
  double most = 0;
  for (const nn::LayerSpec& layer : job.model.spec.layers) {
    const nn::AttentionSpec& own = layer.attention;
    int64_t elements = job.fallbacks.activation ? layer.mlp.intermediate_size : 0;
    const int64_t each_head =
        own.is_recurrent() ? 3 * (own.head_dim + own.v_head_dim) : ops::kTileQueries;
    if (job.fallbacks.applies_to(own, job.device))
      elements = std::max(elements, own.num_heads * each_head);
    most = std::max(most, kTemporaries * 4 * static_cast<double>(elements));
  }
  return most;
}

double logit_bytes(const ShardedJob& run, double targets) {
  const Job& job = run.job();
  const double chunk = job.logit_chunk_bytes();
  const double logits = targets * job.model.spec.vocab_size / run.layout().tp;
  const double factor = job.fallbacks.cross_entropy ? kTemporaries : 1;
  // The rows are shared evenly among the chunks, but any count of them may come.
  if (job.teacher) return std::min(chunk, 8 * logits) * factor;
  const double plain = std::min(chunk, 4 * logits) * factor;
  if (!job.stats.workload.needs_all_logprobs) return plain;
  // Their slopes are kept, where those take no more than two chunks.
  return std::min(logits * job.element_bytes(), 2 * chunk) +
         std::min(chunk / 2, 4 * logits) * factor;
}

/// Of the language model: what the layers keep, and the most that a backward pass then takes.
std::pair<double, double> layer_bytes(const ShardedJob& run, const Stage& stage,
                                      const nn::Recompute& recompute, double tokens) {
  const nn::DecoderSpec& spec = run.job().model.spec;
  const comm::ParallelDims& layout = run.layout();
  const double tile = layout.ep == 1 ? 2.0 * run.job().default_micro_batch_tokens() : tokens;
  const bool tiled = recompute.any() && tokens > tile;
  double kept = 0;
  double most = 0;
  for (const int64_t index : stage.layers) {
    const auto [mlp, others] = run.saved(index);
    const bool last = index + 1 == std::ssize(spec.layers);
    const bool whole = !last && index < recompute.layers;
    const bool keeps_mlp = last ? !tiled : !whole && index >= recompute.mlps;
    // In its backward pass a layer has all of its activations, and the gradients of some.
    most = std::max(
        most, kept + tokens * others * 7 / 4 + (keeps_mlp || !tiled ? tokens : tile) * mlp * 5 / 3);
    kept +=
        tokens * (whole ? 4.0 * spec.residual_size() / layout.tp : others + (keeps_mlp ? mlp : 0));
  }
  return {kept, most};
}

double sight_bytes(const Job& job, double patches, int64_t recomputed) {
  const nn::VisionSpec& spec = *job.model.spec.vision;
  const double element = job.element_bytes();
  const auto at_once = static_cast<double>(nn::VisionTower::patches_per_chunk(job.device));
  const auto [mlp, others] = SavedBytes::of(spec.layers[0], spec.hidden_size, element, {}, true);
  // The projector keeps a few results that are each about as large as its input.
  const double projector = 4 * patches * std::ssize(spec.outputs) * spec.hidden_size * element;
  if (!job.model.tower_has_grad) return projector + std::min(patches, 4 * at_once) * (mlp + others);
  const double kept = 4.0 * recomputed * spec.hidden_size +
                      (std::ssize(spec.layers) - recomputed) * (mlp + others) +
                      spec.patch.size() * (4 + element);
  // One layer is at work, with the gradients of some of its activations.
  return projector + patches * kept + std::min(patches, 16 * at_once) * (mlp + others);
}

void add_pass(const ShardedJob& run, const MemoryPolicy& way, const Stage& stage, Memory& memory) {
  const Job& job = run.job();
  const comm::ParallelDims& layout = run.layout();
  const MicroBatchShape& batch = run.micro_batches(way.micro_batch_tokens);
  const double tokens = batch.tokens / layout.cp;
  const auto [kept, most] = layer_bytes(run, stage, way.recompute, tokens);
  // A stage keeps the micro-batches that are on their way through the later ones.
  const double later = layout.pp - 1 - (&stage - run.stages().data());
  const double chunks = static_cast<double>(layout.virtual_stages);
  const double lead = chunks == 1 ? later : (2 * later + (chunks - 1) * (layout.pp - 1)) / chunks;
  const double ahead = std::min(lead, std::ceil(batch.count) - 1 / chunks);
  memory.activations = ahead * kept + most + tokens * twin_bytes(job);
  if (stage.is_first && batch.patches > 0) {
    const double patches =
        std::max(batch.patches, static_cast<double>(job.stats.workload.max_patches));
    memory.activations += (1 + ahead) * sight_bytes(job, patches, way.recompute.vision_layers);
  }
  if (stage.is_last)
    memory.logits = std::max(kept + logit_bytes(run, batch.targets / layout.cp) - most, 0.0);
}

/// For a held-out example that is longer than any micro-batch in training. A forward pass alone
/// holds one layer's activations at a time.
double evaluation_bytes(const ShardedJob& run, const MemoryPolicy& way, const Stage& stage) {
  const auto longest = static_cast<double>(run.job().stats.workload.longest_eval_example.tokens);
  if (longest <= run.micro_batches(way.micro_batch_tokens).tokens) return 0;
  const double tokens = longest / static_cast<double>(run.layout().cp);
  double most = 0;
  for (const int64_t index : stage.layers)
    most = std::max(most, run.saved(index).mlp + run.saved(index).rest);
  return std::max(tokens * (most + twin_bytes(run.job())),
                  stage.is_last ? logit_bytes(run, tokens) : 0);
}

double generation_bytes(const ShardedJob& run, double in_use) {
  const Job& job = run.job();
  const Workload& demand = job.stats.workload;
  if (demand.generations == 0) return 0;
  const double prompts = std::ceil(1.0 * job.stats.rows_per_step / run.layout().dp());
  const double rows =
      std::min<double>(prompts * demand.completions, generate::default_max_batch_size(job.device));
  const double prompt = job.stats.heaviest.prompt_tokens / job.stats.rows_per_step;
  const double slots = rows * (demand.completion_tokens + prompt / demand.completions);
  double bytes = 12 * rows * job.model.spec.vocab_size;
  for (const nn::LayerSpec& layer : job.model.spec.layers) {
    // Laying the cache out afresh copies it.
    bytes += 2 * slots * layer.attention.cache_width() * job.element_bytes() +
             4 * rows * layer.attention.state_size();
  }
  // Fewer rows are written at once if they would take over half of what is free.
  return std::min(bytes, std::max(job.limit_bytes.value_or(INFINITY) - in_use, 0.0) / 2);
}

}  // namespace

double Memory::total() const {
  double sum = 0;
  for (const auto& [name, part] : kParts) sum += this->*part;
  return sum;
}

Memory memory_of(const ShardedJob& run, const MemoryPolicy& way, const Stage& stage) {
  const Job& job = run.job();
  Memory memory{job.program_bytes, weight_bytes(run, stage),
                other_model_bytes(run, job.teacher) + other_model_bytes(run, job.reward_model)};
  const double in_a_step = add_state(run, stage, memory);
  add_pass(run, way, stage, memory);
  // A reference of known answers scores them all, and is gone before the optimizer is made.
  const double reference =
      other_model_bytes(run, job.reference) - memory.gradients - memory.optimizer;
  const double apart = std::max({in_a_step, generation_bytes(run, memory.persistent()), reference,
                                 evaluation_bytes(run, way, stage)});
  memory.transient = std::max(apart - memory.activations - memory.logits, 0.0);
  if (job.device.is_cpu()) {
    // Fitted to the calibration runs of benchmarks/planning.py.
    const double most = run.layout().world_size > 1 ? 160e6 : 105e6;
    memory.slack = std::min(0.8 * (memory.activations + memory.logits + memory.transient), most);
  }
  return memory;
}

Memory memory_of(const ShardedJob& run, const MemoryPolicy& way) {
  Memory most;
  for (const Stage& stage : run.stages()) {
    if (const Memory own = memory_of(run, way, stage); own.total() > most.total()) most = own;
  }
  return most;
}

}  // namespace burnish::plan
