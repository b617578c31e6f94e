#include "burnish/plan/job.h"

#include <algorithm>
#include <cmath>

#include "burnish/ops/attention.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/logit_chunks.h"
#include "burnish/parallel/dealing.h"

namespace burnish::plan {

Twins Twins::on(at::Device device, at::ScalarType type, const nn::DecoderSpec& model) {
  const auto twin = [&](ops::Op op) { return !ops::fused(op, device, type); };
  // An op that few models use is checked only once it is asked about.
  const auto has = [&](bool (nn::AttentionSpec::*test)() const) {
    return std::ranges::any_of(model.layers, test, &nn::LayerSpec::attention);
  };
  return {twin(ops::Op::kActivation), twin(ops::Op::kAttention),
          has(&nn::AttentionSpec::is_sparse) && twin(ops::Op::kSparseAttention),
          has(&nn::AttentionSpec::is_recurrent) && twin(ops::Op::kScan),
          twin(ops::Op::kCrossEntropy)};
}

bool Twins::attends(const nn::AttentionSpec& mixer, at::Device device) const {
  if (mixer.is_recurrent()) return scan;
  if (mixer.is_sparse()) return sparse_attention;
  return attention ||
         (!device.is_cpu() && !ops::suits_flash(mixer.head_dim, mixer.softcap, mixer.dropout > 0));
}

double Job::logit_chunk_bytes() const {
  return static_cast<double>(ops::logit_chunk_bytes(device, !twins.cross_entropy));
}

Arrangement::Arrangement(const Job& job, const comm::Layout& layout)
    : job_(job),
      layout_(layout),
      stages_(layout.pipeline),
      tokens_a_patch_(parallel::tokens_a_patch(job.model.spec, !job.model.tower_learns)) {
  const Inventory& model = job.model;
  const auto hold = [&](Stage& stage, const Matrices& part) {
    stage.dense += part.dense_on(layout);
    stage.experts += part.experts_on(layout);
    stage.coded += part.coded + part.coded_experts;
    stage.largest_unit = std::max(stage.largest_unit, part.dense_on(layout));
    stage.largest_experts = std::max(stage.largest_experts, part.experts_on(layout));
  };
  const auto hold_table = [&](Stage& stage, const Matrices& table) {
    hold(stage, table);
    stage.tables += table.dense_on(layout);
  };
  const std::vector<comm::Range> chunks = nn::cut_into_chunks(model.spec, layout);
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    Stage& stage = stages_[chunk % stages_.size()];
    for (int64_t layer = chunks[chunk].first; layer < chunks[chunk].end(); ++layer) {
      stage.layers.push_back(layer);
      hold(stage, model.layers[layer]);
      stage.largest_matrix = std::max(stage.largest_matrix, model.layers[layer].largest);
      stage.adapters += model.adapters.dense_on(layout) / static_cast<double>(model.layers.size());
    }
  }
  stages_.front().is_first = stages_.back().is_last = true;
  hold_table(stages_.front(), model.table);
  hold_table(stages_.back(),
             model.spec.tied_head && layout.pipeline > 1 ? model.table : model.head);
  for (const nn::LayerSpec& layer : model.spec.layers) {
    saved_.push_back(
        Saved::by(layer, model.spec.width, job.element_bytes(), layout, model.mlps_learn));
    // About half are the MLP's.
    const double kept = model.adapter_kept * job.element_bytes() / std::ssize(model.layers) / 2;
    saved_.back() = {saved_.back().mlp + kept, saved_.back().others + kept};
  }
}

double Arrangement::updated(const Stage& stage) const {
  const Inventory& model = job_.model;
  double dense = stage.adapters + (stage.is_first ? model.trained_sight() : 0);
  if (!model.trains_language()) return dense / static_cast<double>(layout_.shards);
  dense += stage.dense;
  return dense / static_cast<double>(layout_.shards) +
         stage.experts / static_cast<double>(layout_.expert_shards());
}

/// Follows parallel::deal, but from the update's sums alone.
Batching Arrangement::split(const Work& update, double budget) const {
  const auto ranks = static_cast<double>(layout_.data());
  const double all = update.tokens + tokens_a_patch_ * update.patches;
  const double each = all / update.documents;
  const double longest = std::max(update.longest * all / update.tokens, each);
  const bool are_alike = longest < 1.02 * each;
  const double documents = std::ceil(update.documents / ranks);
  const double size = are_alike ? documents * each : std::max(all / ranks, longest);
  const double capacity = are_alike ? std::max(std::floor(budget / each), 1.0) * each : budget;
  double count = std::min(std::ceil(size / capacity - 1e-9), documents);
  if (layout_.pipeline > 1) {
    const auto stages = static_cast<double>(layout_.pipeline);
    count = std::max(count, std::min(documents, parallel::kBatchesAStage * stages));
  }
  const double uneven = count > 1 ? std::min(size / count + 0.15 * each, budget) : size;
  const double most = are_alike ? std::ceil(documents / count) * each : std::max(uneven, longest);
  return {count, size * ranks / all, most / all * update.tokens, most / all * update.targets,
          most / all * update.patches};
}

const Batching& Arrangement::batching(int64_t budget) const {
  const auto [entry, is_new] = batchings_.try_emplace(budget, Batching{.skew = 0});
  Batching& all = entry->second;
  if (!is_new) return all;
  const Load& load = job_.load;
  const auto take_largest = [&](const Batching& one) {
    for (double Batching::* member : {&Batching::tokens, &Batching::targets, &Batching::patches})
      all.*member = std::max(all.*member, one.*member);
  };
  const auto updates = static_cast<double>(load.first.size());
  for (const Work& update : load.first) {
    const Batching one = split(update, static_cast<double>(budget));
    all.count += one.count / updates;
    all.skew += one.skew / updates;
    take_largest(one);
  }
  if (load.steps == std::ssize(load.first)) return all;
  const Work& most = load.heaviest;
  take_largest(split(most, static_cast<double>(budget)));
  // Among many updates of mixed rows, one will just fill a micro-batch.
  const double fitting = budget * layout_.data() / (most.tokens + tokens_a_patch_ * most.patches);
  const bool are_mixed = std::ranges::any_of(
      load.first, [&](const Work& one) { return one.longest * one.documents > 1.02 * one.tokens; });
  if (fitting < 1 && are_mixed && layout_.pipeline == 1) {
    const Work full = most.times(fitting / layout_.data());
    take_largest({.tokens = full.tokens, .targets = full.targets, .patches = full.patches});
  }
  return all;
}

}  // namespace burnish::plan
