#pragma once

#include "burnish/models/family.h"

/// Preserved tensors are the parts of a checkpoint that are never loaded, such as the vision tower
/// of a model that runs as text-only, or MTP layers that do not train. They stay on disk, and are
/// copied into every saved model.
namespace burnish::models {

/// MTP layers are numbered after the decoder's, so a merge that changes its depth renumbers them.
std::string with_mtp_layer_shifted(const std::string& name, int64_t shift);

class PreservedTensors {
 public:
  PreservedTensors() = default;
  /// Keeps the files open, because a run may overwrite or delete the folder that it loaded.
  explicit PreservedTensors(const store::StoredTensors& stored);

  [[nodiscard]] const store::StoredTensors& all() const { return tensors_; }
  /// A saved model has no `quantization_config`, so these are dequantized like all other weights.
  void dequantize(const Fields& config);
  /// The replacement is saved in the model's dtype, and not in the original tensor's.
  void replace(const std::string& name, store::StoredTensor values);
  /// Resizes the MTP layers' copies of the embedding and the LM head.
  void resize_vocab(int64_t size);
  void shift_mtp_layers(int64_t shift);
  [[nodiscard]] std::vector<store::TensorSource> sources(at::ScalarType save_dtype) const;

 private:
  store::StoredTensors tensors_;
  std::map<std::string, at::ScalarType> stored_dtypes_;
};

/// Everything that a saved model inherits from the checkpoint that it was loaded from.
struct Preserved {
  Fields config;  // the original config.json
  PreservedTensors tensors;
  /// If MTP layers train: maps their copies of the embedding and the LM head to the originals.
  std::map<std::string, std::string> shared_weights;

  /// Whether the language model is the `text_config` of a multimodal model.
  [[nodiscard]] bool has_multimodal_wrapper(const Family& family) const;
  /// The original config, with `language` as its `text_config`.
  [[nodiscard]] Json wrap_config(Json language, const nn::DecoderSpec& spec) const;
  /// Appends the preserved tensors that `weights` does not have yet.
  void add_to(std::vector<store::TensorSource>& weights, at::ScalarType save_dtype) const;
};

}  // namespace burnish::models
