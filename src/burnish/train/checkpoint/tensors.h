#pragma once

#include "burnish/models/model.h"
#include "burnish/train/options.h"

/// The weights and the optimizer's state in a checkpoint's files, exact or quantised.
namespace burnish::train {

/// How one checkpoint is quantised.
struct TensorQuantization {
  CheckpointQuantization weights;
  CheckpointQuantization moments;
};

/// The model's own files.
store::FolderContents model_contents(models::Model& model, const TensorQuantization& rounding,
                                     const store::Files& files, int64_t shard_bytes);
void add_optimizer_contents(store::FolderContents& contents, models::Model& model,
                            const optim::Optimizer& optimizer, const TensorQuantization& rounding);

/// Comes after the model's `restore`, since it may add to the weights.
void restore_optimizer(const store::Path& folder, CheckpointQuantization stored_as,
                       models::Model& model, optim::Optimizer& optimizer);

/// Of a checkpoint with so many `saved` weights, some of which are `trained`.
double checkpoint_bytes(const TrainOptions& options, double saved, double trained);

}  // namespace burnish::train
