#pragma once

#include <vector>

#include "burnish/nn/backbone.h"
#include "burnish/store/folder_writer.h"
#include "burnish/train/memory_plan.h"
#include "burnish/train/options.h"

namespace burnish::train {

/// A backbone, with what training needs that depends on where the model came from: its files, its
/// identity and its memory use. NativeModel implements it for Burnish's own model families.
class TrainableModel {
 public:
  TrainableModel() = default;
  TrainableModel(const TrainableModel&) = delete;
  TrainableModel& operator=(const TrainableModel&) = delete;
  virtual ~TrainableModel() = default;

  [[nodiscard]] virtual nn::Backbone& backbone() const = 0;
  /// Chooses the micro-batch size and recomputation. Collective.
  [[nodiscard]] virtual MemoryPlan plan_memory(const MemoryRequest& request) const = 0;
  /// Adds the settings that tell this model from another when a checkpoint is resumed.
  virtual void add_to_signature(objectives::RunSignature& signature) const = 0;

  /// The model's part of a checkpoint: `files`, its config, and the trainable `weights`, sharded
  /// for `writers` ranks.
  [[nodiscard]] virtual store::FolderContents contents(std::vector<store::TensorSource> weights,
                                                       at::ScalarType dtype,
                                                       const store::Files& files,
                                                       int64_t shard_bytes,
                                                       int64_t writers) const = 0;
  /// The trainable weights in such a folder, under the backbone's names for them.
  [[nodiscard]] virtual store::StoredTensors open_trained(const store::Path& folder) const = 0;
  /// Loads those weights. Collective.
  virtual void restore(const store::Path& folder) = 0;
  /// Writes the final model or adapter. Collective.
  virtual void save(const store::Path& folder, at::ScalarType dtype, const store::Files& files,
                    int64_t shard_bytes) = 0;
  [[nodiscard]] virtual int64_t num_parameters(bool trainable_only) const = 0;

  /// Whether a save holds only a PEFT adapter.
  [[nodiscard]] virtual bool has_adapter() const { return false; }
  /// The bytes that a save adds for tensors that are only copied from the base model.
  [[nodiscard]] virtual int64_t preserved_bytes(at::ScalarType /*dtype*/) const { return 0; }
  /// Whether its initial weights are those of this checkpoint.
  [[nodiscard]] virtual bool was_loaded_from(const store::Path& /*checkpoint*/) const {
    return false;
  }
  /// Whether its forward pass rounds weights, for quantization-aware training (QAT).
  [[nodiscard]] virtual bool uses_fake_quant() const { return false; }
  /// Whether only vision parameters train.
  [[nodiscard]] virtual bool is_language_model_frozen() const { return false; }
};

}  // namespace burnish::train
