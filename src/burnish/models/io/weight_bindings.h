#pragma once

#include <functional>
#include <string>
#include <vector>

#include "burnish/nn/params/parameters.h"
#include "burnish/store/safetensors.h"

/// Moves flat buffers to and from named tensors in safetensors files.
namespace burnish::models {

/// One stored tensor and the memory that it belongs in.
struct WeightBinding {
  std::string name;
  store::Shape shape;
  /// Undefined before the model is allocated, and on a mesh of several ranks.
  ops::MasterWeight memory;
  // The tensor's place in its group, whose buffer or a copy of it is `flat`.
  const nn::FlatBuffer* group = nullptr;
  int64_t tensor_index = 0;
  ops::MasterWeight flat;
  nn::ParamTraits traits;
  // In place of the group: a quantised matrix, and the tensor's first row in it.
  nn::QuantizedWeight* quantized = nullptr;
  int64_t quantized_row = 0;

  [[nodiscard]] const store::Shape& file_shape() const {
    return traits.file_shape.empty() ? shape : traits.file_shape;
  }
  /// Whether this rank keeps any of it.
  [[nodiscard]] bool is_local() const {
    return quantized != nullptr ? quantized->on_this_stage
                                : !group->placement().slices_of(tensor_index).empty();
  }
  /// Writes what this rank keeps, and asks for no other rows. `publish` must follow.
  void fill(const store::RowReader& rows) const;
  void fill(const Tensor& values) const;
  /// All of it in fp32, which may be the memory itself. Every rank must ask.
  [[nodiscard]] Tensor read() const;
  /// It reads the memory whenever it is written, or on a mesh whenever its parcel is gathered.
  [[nodiscard]] store::TensorSource source(at::ScalarType type) const;
};

/// Has the replicas of what was filled catch up.
void sync_replicas(const std::vector<WeightBinding>& bindings);

std::vector<WeightBinding> bind_weights(const std::vector<nn::FlatBuffer*>& groups);
/// These take in quantised matrices too.
std::vector<WeightBinding> bind_base(nn::Parameters& parameters);
std::vector<WeightBinding> bind_all(nn::Parameters& parameters);
/// What a model's or an adapter's files hold.
std::vector<WeightBinding> bind_trained(nn::Parameters& parameters);
/// For a copy of a group's weights.
std::vector<WeightBinding> bind_copy(const nn::FlatBuffer& group, const ops::MasterWeight& copy);
/// Each tensor's gradient, as checkpoints hold the tensor. Every rank must ask.
std::map<std::string, Tensor> gather_gradients(const nn::FlatBuffer& group);

/// Refuses a tensor that is missing, is left over, or has the wrong shape or type.
void check_match(const std::vector<WeightBinding>& bindings, const store::StoredTensors& stored,
                 const store::Path& source);
/// Checks the match, and then reads.
void read_tensors(const std::vector<WeightBinding>& bindings, const store::StoredTensors& stored,
                  const store::Path& source);
/// The sources read the memory whenever they are written.
std::vector<store::TensorSource> sources_of(const std::vector<WeightBinding>& bindings,
                                            at::ScalarType type);

/// Tells models apart by the first and last row of each tensor, without reading the rest.
uint64_t sample_fingerprint(const store::StoredTensors& stored);

}  // namespace burnish::models
