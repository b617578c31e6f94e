#pragma once

#include <functional>
#include <vector>

#include "burnish/nn/backbone.h"

/// Runs micro-batches through a model with the 1F1B pipeline schedule. Without pipeline parallelism
/// that is one forward and one backward pass for each in turn.
namespace burnish::parallel {

struct MicroBatches {
  int64_t count = 0;
  /// May be called more than once per index. An empty batch keeps this rank in lockstep.
  std::function<data::Batch(int64_t index)> batch;
  /// Called in order, on the last stage only, with the hidden states of this context rank's
  /// targets. It may use the LM head, and in training it returns the gradient of `hidden`.
  std::function<Tensor(int64_t index, const data::Batch& batch, const Tensor& hidden)> head;
  nn::ForwardOptions options;  // `expert_load` is set only in training
  /// Whether to run backward passes. Unless `options.defer_grad_reduction` is set, they leave the
  /// gradient reduced over all ranks, and so must be the last of the optimizer step.
  bool training = false;
};

void run_schedule(const nn::Backbone& model, const MicroBatches& micro_batches);

/// The forward or backward pass of one micro-batch through one model chunk (virtual stage).
struct PipelineTask {
  int64_t micro_batch = 0;
  int64_t chunk = 0;
  bool is_backward = false;
};

/// A stage's tasks under 1F1B: warmup forward passes, then one forward and one backward in turn,
/// then the remaining backward passes. With virtual stages this is the interleaved schedule of
/// Narayanan et al. (2021), and `count` must be a multiple of the number of stages.
std::vector<PipelineTask> schedule_1f1b(const comm::ParallelDims& dims, int64_t stage,
                                        int64_t count, bool training);

}  // namespace burnish::parallel
