#pragma once

#include <functional>
#include <string>
#include <vector>

#include "burnish/nn/params/parameters.h"
#include "burnish/store/safetensors.h"

/// Copies weights between the flat parameter buffers and named tensors in safetensors files.
namespace burnish::models {

/// Ties one checkpoint tensor to its place in memory.
struct WeightBinding {
  std::string name;
  store::Shape shape;
  /// Undefined before the model is allocated, and with more than one rank.
  ops::MasterWeight memory;
  // The tensor's flat buffer and its index there. `flat` is that buffer's weights, or a copy.
  const nn::FlatBuffer* group = nullptr;
  int64_t tensor_index = 0;
  ops::MasterWeight flat;
  nn::ParamTraits traits;
  // Set instead of `group` for a quantized weight, with the tensor's first row in it.
  nn::QuantizedWeight* quantized = nullptr;
  int64_t quantized_row = 0;

  [[nodiscard]] const store::Shape& file_shape() const {
    return traits.file_shape.empty() ? shape : traits.file_shape;
  }
  /// Whether this rank holds any of it.
  [[nodiscard]] bool is_local() const {
    return quantized != nullptr ? quantized->on_this_stage
                                : !group->placement().slices_of(tensor_index).empty();
  }
  /// Writes this rank's shard, reading only the rows that it needs. `sync_replicas` must follow.
  void fill(const store::RowReader& rows) const;
  void fill(const Tensor& values) const;
  /// The full tensor in fp32, which may alias the model's memory. Collective: all ranks must call
  /// it.
  [[nodiscard]] Tensor read() const;
  /// A lazy source: it reads the live weights when it is written, or gathered from the ranks.
  [[nodiscard]] store::TensorSource source(at::ScalarType dtype) const;
};

/// All-gathers the filled shards to the ranks that replicate them.
void sync_replicas(const std::vector<WeightBinding>& bindings);

std::vector<WeightBinding> bind_weights(const std::vector<nn::FlatBuffer*>& groups);
/// These include quantized weights.
std::vector<WeightBinding> bind_base(nn::Parameters& parameters);
std::vector<WeightBinding> bind_all(nn::Parameters& parameters);
/// The tensors that a save writes: the adapter's if there is one, else the model's.
std::vector<WeightBinding> bind_trained(nn::Parameters& parameters);
/// Binds a copy of a buffer's weights.
std::vector<WeightBinding> bind_copy(const nn::FlatBuffer& group, const ops::MasterWeight& copy);
/// Each tensor's gradient, in its checkpoint shape. Collective: all ranks must call it.
std::map<std::string, Tensor> gather_gradients(const nn::FlatBuffer& group);

/// Rejects missing and unexpected tensors, and wrong shapes or dtypes.
void check_match(const std::vector<WeightBinding>& bindings, const store::StoredTensors& stored,
                 const store::Path& source);
/// Calls `check_match`, then loads.
void read_tensors(const std::vector<WeightBinding>& bindings, const store::StoredTensors& stored,
                  const store::Path& source);
/// Lazy: each source reads the live weights when it is written.
std::vector<store::TensorSource> sources_of(const std::vector<WeightBinding>& bindings,
                                            at::ScalarType dtype);

/// A cheap hash that tells models apart, from the first and last row of each tensor.
uint64_t sample_fingerprint(const store::StoredTensors& stored);

}  // namespace burnish::models
