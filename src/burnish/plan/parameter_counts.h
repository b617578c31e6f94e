#pragma once

#include <vector>

#include "burnish/nn/decoder.h"

namespace burnish::plan {

/// The matrices of one part of a model, in elements, before any rank has its cut.
struct MatrixCounts {
  double tensor_sharded = 0;  // over the tensor axis
  double replicated = 0;      // on each of its ranks
  double experts = 0;
  double quantized = 0;  // frozen, and held as codes
  double quantized_experts = 0;
  double io_features = 0;  // the sum of their inputs and outputs, experts aside
  double count = 0;
  double largest = 0;

  [[nodiscard]] double total() const {
    return tensor_sharded + replicated + experts + quantized + quantized_experts;
  }
  /// What a rank has in floats, experts aside.
  [[nodiscard]] double dense_per_rank(const comm::ParallelDims& layout) const {
    return tensor_sharded / static_cast<double>(layout.tp) + replicated;
  }
  [[nodiscard]] double experts_per_rank(const comm::ParallelDims& layout) const {
    return experts / static_cast<double>(layout.tp * layout.ep);
  }
};

/// The sizes of a model's parameters. It is the same on any mesh, and needs no memory behind them.
struct ParameterCounts {
  nn::DecoderSpec spec;
  MatrixCounts embedding;  // the embeddings
  std::vector<MatrixCounts> layers;
  MatrixCounts head;  // empty if it is the table
  MatrixCounts tower;
  MatrixCounts projector;
  MatrixCounts adapters;  // if there are any, nothing else trains
  double vectors = 0;
  double adapter_vectors = 0;
  double adapter_macs = 0;             // the weights that adapters have one token meet
  double adapter_saved = 0;            // and the elements that they keep of it
  double quantized_element_bytes = 0;  // for each coded element
  // Whether a gradient reaches the part's weights, or its adapters.
  bool language_has_grad = true;
  bool mlp_has_grad = true;
  bool tower_has_grad = false;
  bool projector_has_grad = false;

  static ParameterCounts of(const nn::Decoder& model);

  [[nodiscard]] bool has_adapters() const { return adapters.total() + adapter_vectors > 0; }
  [[nodiscard]] bool trains_language() const { return language_has_grad && !has_adapters(); }
  [[nodiscard]] double language() const;
  /// Of the vision parts, the elements that train themselves.
  [[nodiscard]] double trainable_vision() const;
  [[nodiscard]] double parameters() const;
  [[nodiscard]] double trainable() const;
};

}  // namespace burnish::plan
