#pragma once

#include "burnish/nn/moe/router.h"

namespace burnish::nn {

/// Takes tokens to the ranks of the expert axis that have their experts, and brings the results
/// back. A token goes to a rank once, however many of its experts are there. What is computed
/// between making this and `arrivals` overlaps with the transfer, in both passes.
class TokenDispatcher {
 public:
  /// Every rank of the axis must make it, even with no tokens.
  TokenDispatcher(const Tensor& x, const Routing& routing, int64_t experts,
                  const ForwardContext& ctx);

  [[nodiscard]] std::pair<Tensor, Routing> wait_dispatch() const;
  /// Takes a result for each arrival, and gives each token the sum of its own.
  [[nodiscard]] Tensor combine(const Tensor& results) const;

 private:
  comm::Group group_;
  int64_t tokens_;
  Tensor sent_;  // the tokens' numbers, by rank
  std::vector<int64_t> sent_counts_;
  std::vector<int64_t> received_counts_;
  std::function<Tensor()> rows_;
  std::function<Tensor()> routing_;
};

}  // namespace burnish::nn
