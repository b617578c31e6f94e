#pragma once

#include "burnish/nn/linear.h"

namespace burnish::nn {

/// Each is [tokens, top_k].
struct Routing {
  Tensor chosen;   // int64
  Tensor weights;  // fp32
};

/// Chooses each token's experts. It works in fp32, since rounding would change the choice.
class Router {
 public:
  /// With a `first` router in the layer, it takes the second row of that one's bias.
  Router(Parameters& parameters, const RouterSpec& spec, int64_t width, int64_t experts,
         int64_t layer, const Router* first);

  [[nodiscard]] Routing route(const Tensor& x, const Pass& pass) const;
  /// Moves each expert's bias by `step`, towards an even share of the `counts`.
  void rebalance(const Tensor& counts, const Tensor& step) const;
  [[nodiscard]] Linear& linear() { return linear_; }

 private:
  [[nodiscard]] Tensor choose(const Tensor& scores) const;

  RouterSpec spec_;
  int64_t layer_;
  Linear linear_;
  const ops::Weight* bias_ = nullptr;
  int64_t first_bias_ = 0;
  const ops::Weight* table_ = nullptr;
};

}  // namespace burnish::nn
