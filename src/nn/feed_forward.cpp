#include "burnish/nn/feed_forward.h"

namespace burnish::nn {

FeedForward::FeedForward(Parameters& parameters, const LayerSpec& spec, int64_t width,
                         int64_t layer)
    : spec_(spec.mlp) {
  if (spec_.width > 0) {
    in_.emplace(parameters, spec_.in, width, std::vector<int64_t>(spec_.gated ? 2 : 1, spec_.width),
                Cut::kRows);
    out_.emplace(parameters, spec_.out, spec_.width, std::vector{width}, Cut::kColumns);
  }
  if (!spec_.share.empty()) {
    share_.emplace(parameters, LinearSpec{.names = {spec_.share}, .stays_in_floats = true}, width,
                   std::vector<int64_t>{1});
  }
  if (!spec.experts) return;
  experts_.emplace(parameters, *spec.experts, width, layer);
  if (spec.picture_experts)
    picture_experts_.emplace(parameters, *spec.picture_experts, width, layer, &*experts_);
}

Tensor FeedForward::mlp(const Tensor& x, const Pass& pass, bool value_wanted) const {
  if (!in_) return {};
  const Tensor wide = in_->forward(x, pass);
  Tensor inner = spec_.gate ? ops::gated(wide, *spec_.gate)
                            : ops::activation(wide, spec_.activation, spec_.gated);
  if (share_) {
    Pass exact = pass;
    exact.fp8 = {};
    inner = inner * share_->forward(x, exact).sigmoid();
  }
  return out_->forward(inner, pass, value_wanted);
}

Tensor FeedForward::forward(const Tensor& x, const Pass& pass, bool value_wanted) const {
  if (!experts_) return mlp(x, pass, value_wanted);
  const auto usual = [&] {
    return experts_->forward(x, pass, [&] { return mlp(x, pass, value_wanted); }, value_wanted);
  };
  return picture_experts_ && pass.pictured.defined()
             ? picture_experts_->forward(x, pass, usual, value_wanted)
             : usual();
}

std::vector<Adaptable*> FeedForward::adaptables() {
  std::vector<Adaptable*> all;
  for (std::optional<Linear>* linear : {&in_, &out_, &share_}) {
    if (*linear) all.push_back(&**linear);
  }
  for (std::optional<Experts>* experts : {&experts_, &picture_experts_}) {
    if (*experts) all.insert(all.end(), {&(*experts)->router().linear(), &**experts});
  }
  return all;
}

}  // namespace burnish::nn
