#pragma once

#include <functional>
#include <vector>

#include "burnish/nn/decoder.h"

/// Takes micro-batches through a model, whatever its mesh.
namespace burnish::parallel {

struct MicroBatches {
  int64_t count = 0;
  /// It may be called more than once. An empty batch keeps this rank in step, and has no targets.
  std::function<data::Batch(int64_t index)> batch;
  /// Called in order, on the last stage alone, with the states of this context rank's targets. It
  /// may use the model's head, and in training returns the states' gradient.
  std::function<Tensor(int64_t index, const data::Batch& batch, const Tensor& hidden)> head;
  nn::ForwardOptions options;  // with a load only in training
  /// These must then be all of an update's passes. They leave its gradient summed over the ranks.
  bool training = false;
};

void run_schedule(const nn::Decoder& model, const MicroBatches& passes);

/// One micro-batch's way through one chunk.
struct PipelineTask {
  int64_t micro_batch = 0;
  int64_t chunk = 0;
  bool is_backward = false;
};

/// A stage's tasks: a warm-up, then one forward and one backward in turn. With interleaved chunks,
/// `batches` must be a multiple of the stages.
std::vector<PipelineTask> schedule_1f1b(const comm::ParallelDims& layout, int64_t stage,
                                        int64_t batches, bool trains);

}  // namespace burnish::parallel
