#pragma once

#include <span>
#include <vector>

#include "burnish/comm/mesh.h"
#include "burnish/data/batch.h"
#include "burnish/ops/attention/attention.h"

/// How a micro-batch's tokens are spread over the context and tensor axes.
namespace burnish::nn {

/// The tokens are cut into two runs for each context rank, which takes one from the start and the
/// matching one from the end, so that each has as much causal attention to do.
class ContextSplit {
 public:
  ContextSplit(int64_t tokens, const comm::Mesh& mesh);

  /// With the tokens that make the runs equal, and even over the tensor axis too.
  [[nodiscard]] int64_t padded_size() const { return padded_; }
  /// How many of this rank's tokens come before a token.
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
  /// For all keys, this rank's queries that see them.
  [[nodiscard]] data::Intervals local_queries(data::Intervals visible) const;
  /// Empty if this rank has all tokens.
  [[nodiscard]] ops::KvAllGather key_exchange() const;

 private:
  comm::Group context_;
  int64_t padded_;
};

/// Ends a batch with documents of one token, which nothing else sees.
data::Batch padded_to(data::Batch batch, int64_t size);

/// Sequence parallelism. Between blocks each tensor rank has an equal run of the tokens. A block
/// takes them all, and gives each rank's share of a sum.
Tensor all_gather_tokens(const Tensor& own, const comm::Group& tensor);
Tensor reduce_scatter_tokens(const Tensor& all, const comm::Group& tensor);

/// The sum of the ranks' values, each of which goes on to use it in a way of its own.
Tensor all_reduce_with_grad(const Tensor& own, const comm::Group& group);

}  // namespace burnish::nn
