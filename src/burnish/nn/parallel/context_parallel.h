#pragma once

#include <span>
#include <vector>

#include "burnish/comm/mesh.h"
#include "burnish/data/batch.h"
#include "burnish/ops/attention/attention.h"

/// Context parallelism: each rank holds some of a micro-batch's tokens, and all-gathers the keys
/// and values.
namespace burnish::nn {

/// The zigzag split. Tokens are cut into two chunks per rank, and each rank takes one from the
/// start and its mirror from the end, which balances the work of causal attention.
class ContextSplit {
 public:
  ContextSplit(int64_t tokens, const comm::Mesh& mesh);

  /// The token count, padded so that the chunks are equal and also divide over the tensor axis.
  [[nodiscard]] int64_t padded_size() const { return padded_; }
  /// The number of this rank's tokens that precede `token`.
  [[nodiscard]] int64_t local_index(int64_t token) const;
  [[nodiscard]] bool owns(int64_t token) const {
    return local_index(token + 1) > local_index(token);
  }

  template <class T>
  [[nodiscard]] std::vector<T> local(const std::vector<T>& all) const {
    if (context_.is_single_rank()) return all;
    std::vector<T> kept;
    for (int64_t token = 0; token < std::ssize(all); ++token) {
      if (owns(token)) kept.push_back(all[token]);
    }
    return kept;
  }
  /// Converts each key's interval of queries to this rank's local indices.
  [[nodiscard]] data::Intervals local_queries(data::Intervals visible) const;
  /// Empty without context parallelism.
  [[nodiscard]] ops::KvAllGather key_exchange() const;

 private:
  comm::Group context_;
  int64_t padded_;
};

/// Pads a batch with one-token documents, which no other token attends to.
data::Batch padded_to(data::Batch batch, int64_t size);

}  // namespace burnish::nn
