#pragma once

#include <span>

#include "burnish/data/packing.h"
#include "burnish/nn/backbone.h"

/// Load balancing: assigns a step's work to data-parallel ranks and micro-batches. Every rank has
/// the whole batch and computes the same assignment, so nothing is communicated.
namespace burnish::parallel {

/// The unit of assignment: a document, or some completions with their prompt.
struct WorkItem {
  int64_t tokens = 0;
  int64_t targets = 0;
  data::Images images;
};

/// The number of text tokens whose activations take as much memory as one vision patch's.
double tokens_per_patch(const nn::DecoderSpec& model, bool is_frozen);

/// With this many micro-batches per stage, the pipeline bubble is at most a fifth of a step.
constexpr int64_t kMicroBatchesPerStage = 4;

/// The multiply-adds of a forward pass over the batch.
double forward_cost(const nn::Backbone& model, const data::Batch& batch);

/// The items of each rank, in ascending order, with nearly equal total costs.
data::Groups balance_across_ranks(std::span<const double> costs, int64_t ranks);

/// This rank's micro-batches, of about `budget` tokens at most. Some are empty if it must stay in
/// lockstep with ranks that have more.
data::Groups assign_micro_batches(const nn::Backbone& model, std::span<const WorkItem> items,
                                  int64_t budget);

}  // namespace burnish::parallel
