#pragma once

#include <vector>

#include "burnish/nn/decoder.h"

namespace burnish::plan {

/// The elements in the matrices of one part of a model, before sharding.
struct MatrixCounts {
  double tensor_sharded = 0;
  double replicated = 0;  // on each tensor-parallel rank
  double experts = 0;
  double quantized = 0;
  double quantized_experts = 0;
  double io_features = 0;  // the sum of their input and output features, experts aside
  double count = 0;
  double largest = 0;

  [[nodiscard]] double total() const {
    return tensor_sharded + replicated + experts + quantized + quantized_experts;
  }
  /// A rank's unquantized elements, experts aside.
  [[nodiscard]] double dense_per_rank(const comm::ParallelDims& layout) const {
    return tensor_sharded / static_cast<double>(layout.tp) + replicated;
  }
  [[nodiscard]] double experts_per_rank(const comm::ParallelDims& layout) const {
    return experts / static_cast<double>(layout.tp * layout.ep);
  }
};

/// The sizes of a model's parameters. They are the same on any mesh, and need no allocation.
struct ParameterCounts {
  nn::DecoderSpec spec;
  MatrixCounts embedding;
  std::vector<MatrixCounts> layers;
  MatrixCounts head;  // empty if tied to the embedding
  MatrixCounts tower;
  MatrixCounts projector;
  MatrixCounts adapters;  // if there are any, nothing else trains
  double vectors = 0;
  double adapter_vectors = 0;
  double adapter_macs = 0;     // adapter multiply-accumulates per token
  double adapter_saved = 0;    // elements that adapters save per token
  double expert_adapters = 0;  // the elements of `adapters` that are on stacked experts
  double quantized_element_bytes = 0;
  // Whether a gradient reaches the part's weights or its adapters.
  bool language_has_grad = true;
  bool mlp_has_grad = true;
  bool tower_has_grad = false;
  bool projector_has_grad = false;

  static ParameterCounts of(const nn::Decoder& model);

  [[nodiscard]] bool has_adapters() const { return adapters.total() + adapter_vectors > 0; }
  [[nodiscard]] bool trains_language() const { return language_has_grad && !has_adapters(); }
  [[nodiscard]] double language() const;
  /// The trainable elements of the vision tower and projector, adapters aside.
  [[nodiscard]] double trainable_vision() const;
  [[nodiscard]] double parameters() const;
  [[nodiscard]] double trainable() const;
};

}  // namespace burnish::plan
