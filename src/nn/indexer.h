#pragma once

#include "burnish/nn/compressor.h"

namespace burnish::nn {

/// Scores all entries before a query with a few cheap heads, so that attention need read only some.
class Indexer {
 public:
  /// It has the layer's cache from `column` on.
  static Indexer make(Parameters& parameters, const IndexerSpec& spec, int64_t width,
                      int64_t query_rank, int64_t layer, int64_t column);

  /// Whether any query of the pass has more entries than it may read.
  [[nodiscard]] bool bites(const Pass& pass) const {
    return pass.mixing->lineage.longest() / keys_.spec().rate > top_k_;
  }
  /// The slots of each query's best entries, as Lineage gives slots.
  [[nodiscard]] Tensor choose(const Tensor& x, const Tensor& narrow, const Tensor& angles,
                              Pass pass) const;

 private:
  Indexer(Parameters& parameters, const IndexerSpec& spec, int64_t width, int64_t query_rank,
          int64_t layer, int64_t column);

  int64_t heads_;
  int64_t top_k_;
  Linear query_;
  Linear weights_;
  Compressor keys_;
};

}  // namespace burnish::nn
