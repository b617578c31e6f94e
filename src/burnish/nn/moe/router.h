#pragma once

#include "burnish/nn/layers/linear.h"

namespace burnish::nn {

/// Each is [tokens, top_k].
struct Routing {
  Tensor expert_ids;  // int64
  Tensor weights;     // fp32
};

/// Chooses each token's experts. It works in fp32, since rounding would change the choice.
class Router {
 public:
  /// With a `first` router in the layer, it takes the second row of that one's bias.
  Router(Parameters& parameters, const RouterSpec& spec, int64_t width, int64_t experts,
         int64_t layer, const Router* first);

  [[nodiscard]] Routing route(const Tensor& x, const ForwardContext& ctx) const;
  /// Moves each expert's bias by `step`, towards an even share of the `counts`.
  void update_bias(const Tensor& counts, const Tensor& step) const;
  [[nodiscard]] Linear& linear() { return linear_; }

 private:
  [[nodiscard]] Tensor select_experts(const Tensor& scores) const;

  RouterSpec spec_;
  int64_t layer_;
  Linear linear_;
  const ops::Weight* bias_ = nullptr;
  int64_t bias_offset_ = 0;
  const ops::Weight* hash_table_ = nullptr;
};

}  // namespace burnish::nn
