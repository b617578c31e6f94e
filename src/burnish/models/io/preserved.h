#pragma once

#include "burnish/models/family.h"

/// The parts of a checkpoint that Burnish does not compute with, such as the vision tower of a
/// model that it reads as text, or MTP layers that do not train. They stay on the disk, and are
/// copied into every result.
namespace burnish::models {

/// MTP layers are numbered after the others, so they move when a merge changes the number of those.
std::string with_mtp_layer_shifted(const std::string& name, int64_t shift);

class PreservedTensors {
 public:
  PreservedTensors() = default;
  /// Keeps the files open, since a run may replace or delete the folder that it started from.
  explicit PreservedTensors(const store::StoredTensors& stored);

  [[nodiscard]] const store::StoredTensors& all() const { return tensors_; }
  /// A result has no `quantization_config`, so quantised tensors are widened as the others are.
  void dequantize(const Fields& config);
  /// The tensor is then written in the result's type, and not in its own.
  void replace(const std::string& name, store::StoredTensor values);
  /// Has the MTP layers' copies of the embedding and the head follow the model's vocabulary.
  void resize_vocab(int64_t size);
  void shift_mtp_layers(int64_t shift);
  [[nodiscard]] std::vector<store::TensorSource> sources(at::ScalarType result_type) const;

 private:
  store::StoredTensors tensors_;
  std::map<std::string, at::ScalarType> stored_dtypes_;
};

/// All that a result takes over from the checkpoint that it began as.
struct Preserved {
  Fields config;  // as the checkpoint has it
  PreservedTensors tensors;
  /// Where MTP layers train: their copies of the embedding and the head, each with its original.
  std::map<std::string, std::string> shared_weights;

  /// Whether the language model is the `text_config` of a larger one.
  [[nodiscard]] bool has_multimodal_wrapper(const Family& family) const;
  /// The checkpoint's config, around that of the language model as it is now.
  [[nodiscard]] Json wrap_config(Json language, const nn::DecoderSpec& spec) const;
  /// Adds the carried tensors to `weights`, but for those that it has already.
  void add_to(std::vector<store::TensorSource>& weights, at::ScalarType result_type) const;
};

}  // namespace burnish::models
