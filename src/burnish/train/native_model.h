#pragma once

#include "burnish/models/model.h"
#include "burnish/train/trainable_model.h"

namespace burnish::train {

/// Presents a models::Model, which must outlive it, to the training engine.
class NativeModel final : public TrainableModel {
 public:
  explicit NativeModel(models::Model& model) : model_(model) {}

  [[nodiscard]] nn::Backbone& backbone() const override { return model_.decoder(); }
  [[nodiscard]] MemoryPlan plan_memory(const MemoryRequest& request) const override {
    return train::plan_memory(model_.decoder(), request);
  }
  void add_to_signature(objectives::RunSignature& signature) const override;

  [[nodiscard]] store::FolderContents contents(std::vector<store::TensorSource> weights,
                                               at::ScalarType dtype, const store::Files& files,
                                               int64_t shard_bytes,
                                               int64_t writers) const override {
    return model_.contents(std::move(weights), dtype, files, shard_bytes, writers);
  }
  [[nodiscard]] store::StoredTensors open_trained(const store::Path& folder) const override {
    return model_.open_trained(folder);
  }
  void restore(const store::Path& folder) override { model_.restore(folder); }
  void save(const store::Path& folder, at::ScalarType dtype, const store::Files& files,
            int64_t shard_bytes) override {
    model_.save(folder, dtype, files, shard_bytes);
  }
  [[nodiscard]] int64_t num_parameters(bool trainable_only) const override {
    return model_.num_parameters(trainable_only);
  }

  [[nodiscard]] bool has_adapter() const override { return model_.has_adapter(); }
  [[nodiscard]] int64_t preserved_bytes(at::ScalarType dtype) const override {
    return model_.preserved_bytes(dtype);
  }
  [[nodiscard]] bool was_loaded_from(const store::Path& checkpoint) const override;
  [[nodiscard]] bool uses_fake_quant() const override {
    return model_.decoder().fake_quant().active();
  }
  [[nodiscard]] bool is_language_model_frozen() const override { return model_.frozen().language; }

 private:
  models::Model& model_;
};

}  // namespace burnish::train
