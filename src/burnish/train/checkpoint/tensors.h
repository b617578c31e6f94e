#pragma once

#include "burnish/train/trainable_model.h"

/// Saves and restores a checkpoint's weights and optimizer state, exact or quantized.
namespace burnish::train {

/// How one checkpoint is quantized.
struct TensorQuantization {
  CheckpointQuantization weights;
  CheckpointQuantization moments;
};

/// The model's own files.
store::FolderContents model_contents(const TrainableModel& model,
                                     const TensorQuantization& quantized, const store::Files& files,
                                     int64_t shard_bytes);
void add_optimizer_contents(store::FolderContents& contents, const TrainableModel& model,
                            const optim::Optimizer& optimizer, const TensorQuantization& quantized);

/// Call it after the model's `restore`, since it may add the low bits of the master weights.
void restore_optimizer(const store::Path& folder, CheckpointQuantization stored_as,
                       const TrainableModel& model, optim::Optimizer& optimizer);

/// The size of a checkpoint with `saved` parameters, of which `trained` have optimizer state.
double checkpoint_bytes(const TrainOptions& options, double saved, double trained);

}  // namespace burnish::train
