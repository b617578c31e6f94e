#pragma once

#include <vector>

#include "burnish/nn/decoder.h"

namespace burnish::plan {

/// The matrices of one part of a model, in elements, before any rank has its cut.
struct Matrices {
  double cut = 0;    // over the tensor axis
  double whole = 0;  // on each of its ranks
  double experts = 0;
  double coded = 0;  // frozen, and held as codes
  double coded_experts = 0;
  double edges = 0;  // the sum of their inputs and outputs, experts aside
  double count = 0;
  double largest = 0;

  [[nodiscard]] double total() const { return cut + whole + experts + coded + coded_experts; }
  /// What a rank has in floats, experts aside.
  [[nodiscard]] double dense_on(const comm::Layout& layout) const {
    return cut / static_cast<double>(layout.tensor) + whole;
  }
  [[nodiscard]] double experts_on(const comm::Layout& layout) const {
    return experts / static_cast<double>(layout.tensor * layout.expert);
  }
};

/// The sizes of a model's parameters. It is the same on any mesh, and needs no memory behind them.
struct Inventory {
  nn::DecoderSpec spec;
  Matrices table;  // the embeddings
  std::vector<Matrices> layers;
  Matrices head;  // empty if it is the table
  Matrices tower;
  Matrices projector;
  Matrices adapters;  // if there are any, nothing else trains
  double vectors = 0;
  double adapter_vectors = 0;
  double adapter_use = 0;   // the weights that adapters have one token meet
  double adapter_kept = 0;  // and the elements that they keep of it
  double code_bytes = 0;    // for each coded element
  // Whether a gradient reaches the part's weights, or its adapters.
  bool language_learns = true;
  bool mlps_learn = true;
  bool tower_learns = false;
  bool projector_learns = false;

  static Inventory of(const nn::Decoder& model);

  [[nodiscard]] bool is_adapted() const { return adapters.total() + adapter_vectors > 0; }
  [[nodiscard]] bool trains_language() const { return language_learns && !is_adapted(); }
  [[nodiscard]] double language() const;
  /// Of the vision parts, the elements that train themselves.
  [[nodiscard]] double trained_sight() const;
  [[nodiscard]] double parameters() const;
  [[nodiscard]] double trained() const;
};

}  // namespace burnish::plan
