#include "burnish/plan/job.h"

#include <algorithm>
#include <cmath>

#include "burnish/ops/attention/attention.h"
#include "burnish/ops/loss/logit_chunks.h"
#include "burnish/ops/runtime/dispatch.h"
#include "burnish/parallel/load_balancing.h"

namespace burnish::plan {

Fallbacks Fallbacks::on(at::Device device, at::ScalarType type, const nn::DecoderSpec& model) {
  const auto twin = [&](ops::Op op) { return !ops::has_fused_kernel(op, device, type); };
  // An op that few models use is checked only once it is asked about.
  const auto has = [&](bool (nn::AttentionSpec::*test)() const) {
    return std::ranges::any_of(model.layers, test, &nn::LayerSpec::attention);
  };
  return {twin(ops::Op::kActivation), twin(ops::Op::kAttention),
          has(&nn::AttentionSpec::is_sparse) && twin(ops::Op::kSparseAttention),
          has(&nn::AttentionSpec::is_recurrent) && twin(ops::Op::kScan),
          twin(ops::Op::kCrossEntropy)};
}

bool Fallbacks::applies_to(const nn::AttentionSpec& mixer, at::Device device) const {
  if (mixer.is_recurrent()) return scan;
  if (mixer.is_sparse()) return sparse_attention;
  return attention || (!device.is_cpu() &&
                       !ops::flash_supports(mixer.head_dim, mixer.softcap, mixer.dropout > 0));
}

double Job::logit_chunk_bytes() const {
  return static_cast<double>(ops::logit_chunk_bytes(device, !fallbacks.cross_entropy));
}

ShardedJob::ShardedJob(const Job& job, const comm::ParallelDims& layout)
    : job_(job),
      layout_(layout),
      stages_(layout.pp),
      tokens_per_patch_(parallel::tokens_per_patch(job.model.spec, !job.model.tower_has_grad)) {
  const ParameterCounts& model = job.model;
  const auto hold = [&](Stage& stage, const MatrixCounts& part) {
    stage.dense += part.dense_per_rank(layout);
    stage.experts += part.experts_per_rank(layout);
    stage.quantized += part.quantized + part.quantized_experts;
    stage.largest_unit = std::max(stage.largest_unit, part.dense_per_rank(layout));
    stage.largest_experts = std::max(stage.largest_experts, part.experts_per_rank(layout));
  };
  const auto hold_table = [&](Stage& stage, const MatrixCounts& table) {
    hold(stage, table);
    stage.embeddings += table.dense_per_rank(layout);
  };
  const std::vector<comm::Range> chunks = nn::partition_layers(model.spec, layout);
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    Stage& stage = stages_[chunk % stages_.size()];
    for (int64_t layer = chunks[chunk].first; layer < chunks[chunk].end(); ++layer) {
      stage.layers.push_back(layer);
      hold(stage, model.layers[layer]);
      stage.largest_matrix = std::max(stage.largest_matrix, model.layers[layer].largest);
      stage.adapters +=
          model.adapters.dense_per_rank(layout) / static_cast<double>(model.layers.size());
    }
  }
  stages_.front().is_first = stages_.back().is_last = true;
  hold_table(stages_.front(), model.embedding);
  hold_table(stages_.back(),
             model.spec.tie_word_embeddings && layout.pp > 1 ? model.embedding : model.head);
  for (const nn::LayerSpec& layer : model.spec.layers) {
    saved_.push_back(SavedBytes::of(layer, model.spec.hidden_size, job.element_bytes(), layout,
                                    model.mlp_has_grad));
    // About half are the MLP's.
    const double kept = model.adapter_saved * job.element_bytes() / std::ssize(model.layers) / 2;
    saved_.back() = {saved_.back().mlp + kept, saved_.back().rest + kept};
  }
}

double ShardedJob::optimized_elements(const Stage& stage) const {
  const ParameterCounts& model = job_.model;
  double dense = stage.adapters + (stage.is_first ? model.trainable_vision() : 0);
  if (!model.trains_language()) return dense / static_cast<double>(layout_.zero_shards);
  dense += stage.dense;
  return dense / static_cast<double>(layout_.zero_shards) +
         stage.experts / static_cast<double>(layout_.expert_zero_shards());
}

/// Follows parallel::deal, but from the update's sums alone.
MicroBatchShape ShardedJob::split(const Work& update, double budget) const {
  const auto ranks = static_cast<double>(layout_.dp());
  const double all = update.tokens + tokens_per_patch_ * update.patches;
  const double each = all / update.documents;
  const double longest = std::max(update.longest * all / update.tokens, each);
  const bool are_alike = longest < 1.02 * each;
  const double documents = std::ceil(update.documents / ranks);
  const double size = are_alike ? documents * each : std::max(all / ranks, longest);
  const double capacity = are_alike ? std::max(std::floor(budget / each), 1.0) * each : budget;
  double count = std::min(std::ceil(size / capacity - 1e-9), documents);
  if (layout_.pp > 1) {
    const auto stages = static_cast<double>(layout_.pp);
    count = std::max(count, std::min(documents, parallel::kMicroBatchesPerStage * stages));
  }
  const double uneven = count > 1 ? std::min(size / count + 0.15 * each, budget) : size;
  const double most = are_alike ? std::ceil(documents / count) * each : std::max(uneven, longest);
  return {count, size * ranks / all, most / all * update.tokens, most / all * update.targets,
          most / all * update.patches};
}

const MicroBatchShape& ShardedJob::micro_batches(int64_t budget) const {
  const auto [entry, is_new] = micro_batches_.try_emplace(budget, MicroBatchShape{.imbalance = 0});
  MicroBatchShape& all = entry->second;
  if (!is_new) return all;
  const WorkloadStats& load = job_.stats;
  const auto take_largest = [&](const MicroBatchShape& one) {
    for (double MicroBatchShape::* member :
         {&MicroBatchShape::tokens, &MicroBatchShape::targets, &MicroBatchShape::patches})
      all.*member = std::max(all.*member, one.*member);
  };
  const auto updates = static_cast<double>(load.sampled.size());
  for (const Work& update : load.sampled) {
    const MicroBatchShape one = split(update, static_cast<double>(budget));
    all.count += one.count / updates;
    all.imbalance += one.imbalance / updates;
    take_largest(one);
  }
  if (load.steps == std::ssize(load.sampled)) return all;
  const Work& most = load.heaviest;
  take_largest(split(most, static_cast<double>(budget)));
  // Among many updates of mixed rows, one will just fill a micro-batch.
  const double fitting = budget * layout_.dp() / (most.tokens + tokens_per_patch_ * most.patches);
  const bool are_mixed = std::ranges::any_of(load.sampled, [&](const Work& one) {
    return one.longest * one.documents > 1.02 * one.tokens;
  });
  if (fitting < 1 && are_mixed && layout_.pp == 1) {
    const Work full = most.scaled(fitting / layout_.dp());
    take_largest({.tokens = full.tokens, .targets = full.targets, .patches = full.patches});
  }
  return all;
}

}  // namespace burnish::plan
