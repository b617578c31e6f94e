#pragma once

#include <span>

#include "burnish/data/packing.h"
#include "burnish/nn/decoder.h"

/// Shares an update's work among ranks and micro-batches. Every rank works out the same deal.
namespace burnish::parallel {

/// A document, or some answers with their prompt.
struct WorkItem {
  int64_t tokens = 0;
  int64_t targets = 0;
  data::Images images;
};

/// The tokens whose activations take as much memory as one patch's in the tower.
double tokens_per_patch(const nn::DecoderSpec& model, bool is_frozen);

/// With this many micro-batches for each stage, a pipeline is idle a fifth of the time at most.
constexpr int64_t kMicroBatchesPerStage = 4;

/// In the multiply-adds of a forward pass, by which work is shared out.
double forward_cost(const nn::Decoder& model, const data::Batch& batch);

/// Each rank's items, in their own order, with sums of costs that are nearly equal.
data::Groups balance_across_ranks(std::span<const double> costs, int64_t ranks);

/// This rank's micro-batches. One is empty where the rank must keep in step with others that have
/// more.
data::Groups assign_micro_batches(const nn::Decoder& model, std::span<const WorkItem> items,
                                  int64_t budget);

}  // namespace burnish::parallel
