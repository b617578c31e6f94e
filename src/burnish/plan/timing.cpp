#include "burnish/plan/timing.h"

#include <algorithm>
#include <cmath>

#include "burnish/generate/generate.h"
#include "burnish/plan/cost_model.h"

namespace burnish::plan {
namespace {

constexpr double kDiskBytesASecond = 2e9;
/// Transfers that overlap still take this share of their time from the work beside them.
constexpr double kInterference = 0.15;

/// Ranks on a CPU that meet in every layer each wait for the other's slow moments. This share of
/// their work is fitted to the calibration runs of benchmarks/planning.py.
constexpr double kJitter = 0.1;

/// Times the work of one stage.
class Clock {
 public:
  Clock(const ShardedJob& run, const MemoryPolicy& way, const Hardware& hardware)
      : run_(run),
        job_(run.job()),
        demand_(job_.stats.workload),
        layout_(run.layout()),
        way_(way),
        hardware_(hardware),
        own_{job_, hardware, job_.model, layout_},
        update_(job_.stats.mean()),
        count_(run.micro_batches(way.micro_batch_tokens).count),
        share_(run.micro_batches(way.micro_batch_tokens).imbalance / layout_.dp() / count_),
        portion_{update_.tokens * share_ / layout_.cp, update_.targets * share_ / layout_.cp,
                 2 * update_.pairs / update_.tokens} {}

  /// The passes of an update, with what they wait for.
  [[nodiscard]] Timing passes(const ShardedJob::Stage& stage) const {
    ForwardBackward all;
    OpCost again;
    double talk = 0;  // in a forward pass
    double talk_again = 0;
    for (const int64_t index : stage.layers) {
      if (job_.model.spec.layers[index].mtp && !demand_.run_mtp) continue;
      const ForwardBackward layer =
          own_.layer(index, portion_, run_.saved(index), way_.recompute, again);
      all.forward += layer.forward;
      all.backward += layer.backward;
      const auto [mixing, feeding] = talk_in(job_.model.spec.layers[index]);
      talk += mixing + feeding;
      talk_again += (index < way_.recompute.layers ? mixing : 0) +
                    (index < way_.recompute.mlps ? feeding / 2 : 0);
    }
    if (stage.is_first && update_.patches > 0) {
      const ForwardBackward sight =
          own_.vision(update_.patches * share_, update_.patch_pairs * share_,
                      way_.recompute.vision_layers, again);
      all.forward += sight.forward;
      all.backward += sight.backward;
    }
    const ForwardBackward head = stage.is_last ? head_effort() : ForwardBackward{};
    const auto seconds = [&](const OpCost& effort) { return count_ * effort.seconds(hardware_); };
    const double jitter =
        job_.device.is_cpu() && talk > 0
            ? kJitter * seconds(all.forward + all.backward + head.forward + head.backward)
            : 0;
    const double stream = 4 * portion_.tokens / layout_.tp * job_.model.spec.residual_size();
    if (layout_.pp > 1)
      talk +=
          layout_.virtual_stages * hardware_.send_seconds(stream, layout_.world_size / layout_.pp);
    const double reading = seconds(all.forward + head.forward) + count_ * talk;
    return {.scoring = demand_.no_grad_passes * reading + seconds(others_reading()),
            .forward = seconds(all.forward),
            .head = seconds(head.forward + head.backward + (rescores() ? head.forward : OpCost{})),
            .backward = seconds(all.backward),
            .recompute = seconds(again),
            .communication = count_ * (2 * talk + talk_again) + jitter,
            .precompute = demand_.precompute_passes * job_.stats.distinct_steps * reading};
  }

  /// What ZeRO and the sum of the gradients add to such passes.
  [[nodiscard]] double sharing(const ShardedJob::Stage& stage, const Timing& passes) const {
    const ParameterCounts& model = job_.model;
    const bool trains = model.trains_language();
    const int64_t zero = layout_.zero_stage;
    const double wire =
        layout_.reduce_dtype ? c10::elementSize(*layout_.reduce_dtype) : job_.gradient_bytes();
    double each_pass = 0;
    double at_end = 0;
    const auto share = [&](double size, int64_t most_zero, bool learns, bool of_experts) {
      const int64_t stride = layout_.tp * (of_experts ? layout_.ep : 1);
      const int64_t shards = of_experts ? layout_.expert_zero_shards() : layout_.zero_shards;
      const int64_t repeats = layout_.replicas() / (of_experts ? layout_.ep : 1) / shards;
      const int64_t own = std::min(zero, most_zero);
      const double values = hardware_.ring_seconds(size * job_.element_bytes(), shards, stride);
      if (own == 3) each_pass += (2 + demand_.no_grad_passes) * values;
      if (!learns) return;
      (own >= 2 ? each_pass : at_end) += hardware_.ring_seconds(size * wire, shards, stride);
      at_end += (own < 3 ? values : 0) +
                2 * hardware_.ring_seconds(size * wire / shards, repeats, stride * shards);
    };
    share(stage.dense, 3, trains, false);
    share(stage.experts, 3, trains, true);
    const double layered = at_end;
    share(stage.adapters + (stage.is_first ? model.trainable_vision() : 0), 1, true, false);
    const double all = count_ * each_pass + at_end;
    // A CPU's cores do the copying themselves.
    if (job_.device.is_cpu() || !layout_.overlap_comm) return all;
    const double work = passes.forward + passes.backward + passes.recompute;
    const auto exposed = [](double transfer, double beside, double tail) {
      return std::max(transfer - beside, transfer * (tail + (1 - tail) * kInterference));
    };
    // The first unit's gradient comes last, and nothing is left to hide it.
    const double tail = std::min(stage.largest_unit / (stage.dense + stage.experts), 1.0);
    return exposed(count_ * each_pass, work, tail / 2) + exposed(layered, work / count_, tail) +
           (at_end - layered);
  }

  [[nodiscard]] double optimizer(const ShardedJob::Stage& stage) const {
    using optim::OptimizerOptions;
    const OptimizerOptions& options = job_.optimizer;
    const double own = run_.optimized_elements(stage);
    const bool is_coded = options.kind == OptimizerOptions::kAdamW8Bit;
    // The gradients are read twice and zeroed. Narrow state goes through fp32 pieces.
    const double pieces = (is_coded ? 48 : 0) + (options.grad_dtype != at::kFloat ? 12 : 0);
    OpCost effort{.bytes = own * (3 * job_.gradient_bytes() + 8 + 16 + pieces), .launches = 20};
    if (options.kind == OptimizerOptions::kMuon && job_.model.trains_language())
      effort.matmul_flops =
          5.0 * options.muon.ns_steps * job_.model.spec.hidden_size * (own - stage.embeddings);
    const double away = options.offload.target == optim::Offload::kDisk ? kDiskBytesASecond
                                                                        : hardware_.host_bandwidth;
    const double moved = options.offload.is_off_device(job_.device) ? own * (is_coded ? 4 : 16) : 0;
    return effort.seconds(hardware_) + moved / away;
  }

  [[nodiscard]] double generation() const {
    if (demand_.generations == 0) return 0;
    const double prompts = 1.0 * job_.stats.rows_per_step / layout_.dp();
    const double prompt = update_.prompt_tokens / job_.stats.rows_per_step;
    const double all = prompts * demand_.completions;
    const double waves = std::ceil(all / generate::default_max_batch_size(job_.device));
    const auto tokens = static_cast<double>(demand_.completion_tokens);
    const double rows = all / waves;
    const OpCost effort =
        own_.prefill({prompts * prompt, prompts, prompt}) +
        waves * (tokens - 1) * own_.decode_step(rows, rows * (prompt + tokens / 2));
    return demand_.generations * effort.seconds(hardware_);
  }

 private:
  [[nodiscard]] ForwardBackward head_effort() const {
    const int64_t depths = demand_.run_mtp ? 1 + job_.model.spec.num_mtp_layers() : 1;
    return own_.head(portion_.targets * depths);
  }

  /// Whether the logits are too many to keep until their weights are known.
  [[nodiscard]] bool rescores() const {
    return demand_.needs_all_logprobs &&
           portion_.targets * job_.model.spec.vocab_size * job_.element_bytes() >
               2 * job_.logit_chunk_bytes();
  }

  [[nodiscard]] OpCost others_reading() const {
    OpCost all;
    for (const auto* other : {&job_.teacher, &job_.reward_model}) {
      if (*other) all += CostModel{job_, hardware_, **other, layout_}.prefill(portion_);
    }
    return all;
  }

  /// The seconds that a layer's two halves wait for other ranks in one pass.
  [[nodiscard]] std::pair<double, double> talk_in(const nn::LayerSpec& layer) const {
    const double stream = portion_.tokens * job_.model.spec.hidden_size * job_.element_bytes();
    const double cut = 2 * hardware_.ring_seconds(stream, layout_.tp, 1);
    const nn::AttentionSpec& attention = layer.attention;
    const double keys = portion_.tokens * layout_.cp * job_.element_bytes() *
                        attention.num_kv_heads * (attention.head_dim + attention.v_head_dim) /
                        layout_.tp;
    // The backward pass gathers the keys again, and scatters their gradients.
    const double mixing = cut + 1.5 * hardware_.ring_seconds(keys, layout_.cp, layout_.tp);
    if (!layer.experts || layout_.ep == 1) return {mixing, cut};
    const auto ranks = static_cast<double>(layout_.ep);
    const double copies = ranks * (1 - std::pow(1 - 1 / ranks, layer.experts->router.top_k));
    return {mixing,
            cut + 2 * hardware_.all_to_all_seconds(copies * stream, layout_.ep, layout_.tp)};
  }

  const ShardedJob& run_;
  const Job& job_;
  const Workload& demand_;
  const comm::ParallelDims& layout_;
  const MemoryPolicy& way_;
  const Hardware& hardware_;
  CostModel own_;
  Work update_;
  double count_;  // of micro-batches
  double share_;  // of the update, in each
  RankBatch portion_;
};

}  // namespace

double Timing::total() const {
  double sum = 0;
  for (const auto& [name, part] : kParts) sum += this->*part;
  return sum;
}

Timing timing_of(const ShardedJob& run, const MemoryPolicy& way, const Hardware& hardware) {
  const Clock clock(run, way, hardware);
  Timing busiest;
  double all_stages = 0;
  double sharing = 0;
  double optimizer = 0;
  for (const ShardedJob::Stage& stage : run.stages()) {
    const Timing own = clock.passes(stage);
    all_stages += own.total();
    if (own.total() > busiest.total()) busiest = own;
    sharing = std::max(sharing, clock.sharing(stage, own));
    optimizer = std::max(optimizer, clock.optimizer(stage));
  }
  // One micro-batch must go through all the other stages too.
  busiest.pipeline_bubble = (all_stages - busiest.total()) /
                            run.micro_batches(way.micro_batch_tokens).count /
                            run.layout().virtual_stages;
  busiest.communication += sharing;
  busiest.optimizer = optimizer;
  busiest.generation = clock.generation();
  return busiest;
}

}  // namespace burnish::plan
