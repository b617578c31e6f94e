#pragma once

#include "burnish/nn/attention/compressor.h"

namespace burnish::nn {

/// Scores all entries before a query with a few cheap heads, so that attention need read only some.
class Indexer {
 public:
  /// It has the layer's cache from `column` on.
  static Indexer make(Parameters& parameters, const IndexerSpec& spec, int64_t width,
                      int64_t query_rank, int64_t layer, int64_t column);

  /// Whether any query of the pass has more entries than it may read.
  [[nodiscard]] bool is_selective(const ForwardContext& ctx) const {
    return ctx.mixer->slot_mapping.max_length() / keys_.spec().compress_rate > top_k_;
  }
  /// The slots of each query's best entries, as Lineage gives slots.
  [[nodiscard]] Tensor select(const Tensor& x, const Tensor& narrow, const Tensor& angles,
                              ForwardContext ctx) const;

 private:
  Indexer(Parameters& parameters, const IndexerSpec& spec, int64_t width, int64_t query_rank,
          int64_t layer, int64_t column);

  int64_t num_heads_;
  int64_t top_k_;
  Linear query_;
  Linear weights_;
  Compressor keys_;
};

}  // namespace burnish::nn
