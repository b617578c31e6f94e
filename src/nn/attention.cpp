// Softmax attention with grouped queries.

#include <ATen/ops/cat.h>

#include "burnish/nn/mixer.h"
#include "burnish/nn/prefix.h"
#include "burnish/ops/rope.h"

namespace burnish::nn {
namespace {

std::vector<int64_t> qkv_widths(const AttentionSpec& spec, bool with_gates) {
  return {spec.heads * spec.head_dim * (with_gates ? 2 : 1), spec.kv_heads * spec.head_dim,
          spec.kv_heads * spec.value_dim};
}

class Attention final : public Mixer {
 public:
  Attention(Parameters& parameters, const AttentionSpec& spec, int64_t width, int64_t layer)
      : Mixer(parameters, spec, layer),
        qkv_(parameters, spec.qkv, width, qkv_widths(spec, spec.gated), Cut::kRows) {
    if (spec.sinks.empty()) return;
    sinks_ = parameters.vectors.add({{spec.sinks, spec.heads, {}, {Traits::kRandom}}}, 0, false,
                                    Cut::kRows);
  }

  void declare_last(Parameters& parameters) override {
    if (!spec_.norms) return;
    const auto declare = [&](const NormSpec& norm, int64_t own_heads) {
      const int64_t heads = own_heads * parameters.mesh().tensor.size();
      if (spec_.norms->scope == QueryKeyNorms::kSharedByHeads)
        return Norm(parameters, norm, {spec_.head_dim});
      const bool together = spec_.norms->scope == QueryKeyNorms::kAllHeads;
      return Norm(
          parameters, norm,
          together ? std::vector{heads * spec_.head_dim} : std::vector{heads, spec_.head_dim},
          Cut::kRows);
    };
    norms_ = {declare(spec_.norms->query, spec_.heads), declare(spec_.norms->key, spec_.kv_heads)};
  }

  [[nodiscard]] Tensor mix(const Tensor& x, const Pass& pass) const override {
    const Tensor projected = qkv_.forward(x, pass);
    if (!spec_.gated) return attend(prepared(projected, pass), pass);
    const Tensors parts = projected.split_with_sizes(qkv_widths(spec_, true), 1);
    const Tensors halves = parts[0].unflatten(1, {spec_.heads, 2, spec_.head_dim}).unbind(2);
    const Tensor qkv = at::cat({halves[0].flatten(1), parts[1], parts[2]}, 1);
    return attend(prepared(qkv, pass), pass) * halves[1].sigmoid().flatten(1);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override { return {&qkv_}; }

 private:
  [[nodiscard]] Tensor normalised(const Tensor& qkv, const Pass& pass) const {
    const QueryKeyNorms::Scope scope = spec_.norms->scope;
    if (scope == QueryKeyNorms::kSharedByHeads ||
        (scope == QueryKeyNorms::kAllHeads && pass.tensor.alone())) {
      return ops::head_norm(qkv, scope == QueryKeyNorms::kAllHeads ? 1 : spec_.heads,
                            norms_[0].weights(qkv.device()), norms_[1].weights(qkv.device()));
    }
    const Tensors parts = qkv.split_with_sizes(qkv_widths(spec_, false), 1);
    return at::cat({norms_[0].forward(parts[0]), norms_[1].forward(parts[1]), parts[2]}, 1);
  }

  [[nodiscard]] Tensor prepared(Tensor qkv, const Pass& pass) const {
    if (spec_.norms) qkv = normalised(qkv, pass);
    if (spec_.rotary) {
      qkv = ops::rope(qkv, pass.mixing->angles.at(*spec_.rotary), spec_.heads + spec_.kv_heads,
                      {spec_.head_dim, 0, spec_.interleaved});
    }
    if (!spec_.growth) return qkv;
    const Tensor periods =
        (pass.mixing->positions + 1).div(spec_.growth->period, "floor").to(at::kFloat);
    Tensors parts = qkv.split_with_sizes(qkv_widths(spec_, false), 1);
    parts[0] = (parts[0] * (periods.log1p() * spec_.growth->gain + 1).unsqueeze(1)).to(qkv.dtype());
    return at::cat(parts, 1);
  }

  [[nodiscard]] Tensor attend(const Tensor& qkv, const Pass& pass) const {
    ops::AttentionOptions options = options_for(pass, qkv.size(0));
    if (sinks_ != nullptr) options.sinks = *sinks_;
    const Pass::Mixing& mixing = *pass.mixing;
    const int64_t queries = spec_.heads * spec_.head_dim;
    const bool has_prefix = mixing.prefix.value.defined();
    const ops::KeyExchange keys =
        has_prefix ? prefix_exchange(mixing, layer_, qkv.size(1) - queries) : mixing.keys;
    if (mixing.cache == nullptr) return ops::attention(qkv, options, keys);
    const Tensor slots = store(qkv.slice(1, queries), pass);
    return ops::cached_attention(qkv.slice(1, 0, queries), has_prefix ? keys.gather(slots) : slots,
                                 options);
  }

  Linear qkv_;
  std::vector<Norm> norms_;  // of queries and keys
  const ops::Weight* sinks_ = nullptr;
};

}  // namespace

std::unique_ptr<Mixer> make_attention(Parameters& parameters, const AttentionSpec& spec,
                                      int64_t width, int64_t layer) {
  return std::make_unique<Attention>(parameters, spec, width, layer);
}

}  // namespace burnish::nn
