// Softmax attention with grouped queries.

#include <ATen/ops/cat.h>

#include "burnish/nn/attention/mixer.h"
#include "burnish/nn/peft/prefix_tuning.h"
#include "burnish/ops/pointwise/rope.h"

namespace burnish::nn {
namespace {

std::vector<int64_t> qkv_widths(const AttentionSpec& spec, bool with_gates) {
  return {spec.num_heads * spec.head_dim * (with_gates ? 2 : 1), spec.num_kv_heads * spec.head_dim,
          spec.num_kv_heads * spec.v_head_dim};
}

class Attention final : public Mixer {
 public:
  Attention(Parameters& parameters, const AttentionSpec& spec, int64_t width, int64_t layer)
      : Mixer(parameters, spec, layer),
        qkv_(parameters, spec.qkv_proj, width, qkv_widths(spec, spec.output_gate),
             Sharding::kColumnParallel) {
    if (spec.sinks.empty()) return;
    sinks_ = parameters.vectors.add({{spec.sinks, spec.num_heads, {}, {ParamTraits::kRandom}}}, 0,
                                    false, Sharding::kColumnParallel);
  }

  void declare_last(Parameters& parameters) override {
    if (!spec_.qk_norm) return;
    const auto declare = [&](const NormSpec& norm, int64_t own_heads) {
      const int64_t heads = own_heads * parameters.mesh().tensor.size();
      if (spec_.qk_norm->scope == QkNormSpec::kSharedByHeads)
        return Norm(parameters, norm, {spec_.head_dim});
      const bool together = spec_.qk_norm->scope == QkNormSpec::kAcrossHeads;
      return Norm(
          parameters, norm,
          together ? std::vector{heads * spec_.head_dim} : std::vector{heads, spec_.head_dim},
          Sharding::kColumnParallel);
    };
    norms_ = {declare(spec_.qk_norm->query, spec_.num_heads),
              declare(spec_.qk_norm->key, spec_.num_kv_heads)};
  }

  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx) const override {
    const Tensor projected = qkv_.forward(x, ctx);
    if (!spec_.output_gate) return attend(prepared(projected, ctx), ctx);
    const Tensors parts = projected.split_with_sizes(qkv_widths(spec_, true), 1);
    const Tensors halves = parts[0].unflatten(1, {spec_.num_heads, 2, spec_.head_dim}).unbind(2);
    const Tensor qkv = at::cat({halves[0].flatten(1), parts[1], parts[2]}, 1);
    return attend(prepared(qkv, ctx), ctx) * halves[1].sigmoid().flatten(1);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override { return {&qkv_}; }

 private:
  [[nodiscard]] Tensor normalised(const Tensor& qkv, const ForwardContext& ctx) const {
    const QkNormSpec::Scope scope = spec_.qk_norm->scope;
    if (scope == QkNormSpec::kSharedByHeads ||
        (scope == QkNormSpec::kAcrossHeads && ctx.tensor_group.is_single_rank())) {
      return ops::qk_norm(qkv, scope == QkNormSpec::kAcrossHeads ? 1 : spec_.num_heads,
                          norms_[0].weights(qkv.device()), norms_[1].weights(qkv.device()));
    }
    const Tensors parts = qkv.split_with_sizes(qkv_widths(spec_, false), 1);
    return at::cat({norms_[0].forward(parts[0]), norms_[1].forward(parts[1]), parts[2]}, 1);
  }

  [[nodiscard]] Tensor prepared(Tensor qkv, const ForwardContext& ctx) const {
    if (spec_.qk_norm) qkv = normalised(qkv, ctx);
    if (spec_.rotary) {
      qkv =
          ops::rope(qkv, ctx.mixer->cos_sin.at(*spec_.rotary), spec_.num_heads + spec_.num_kv_heads,
                    {spec_.head_dim, 0, spec_.rope_interleaved});
    }
    if (!spec_.temperature) return qkv;
    const Tensor periods =
        (ctx.mixer->positions + 1).div(spec_.temperature->floor_scale, "floor").to(at::kFloat);
    Tensors parts = qkv.split_with_sizes(qkv_widths(spec_, false), 1);
    parts[0] = (parts[0] * (periods.log1p() * spec_.temperature->attn_scale + 1).unsqueeze(1))
                   .to(qkv.dtype());
    return at::cat(parts, 1);
  }

  [[nodiscard]] Tensor attend(const Tensor& qkv, const ForwardContext& ctx) const {
    ops::AttentionOptions options = attention_options(ctx, qkv.size(0));
    if (sinks_ != nullptr) options.sinks = *sinks_;
    const ForwardContext::MixerContext& mixing = *ctx.mixer;
    const int64_t queries = spec_.num_heads * spec_.head_dim;
    const bool has_prefix = mixing.prefix.value.defined();
    const ops::KvAllGather keys =
        has_prefix ? prefix_exchange(mixing, layer_, qkv.size(1) - queries) : mixing.kv_exchange;
    if (mixing.cache == nullptr) return ops::attention(qkv, options, keys);
    const Tensor slots = append_to_cache(qkv.slice(1, queries), ctx);
    return ops::cached_attention(qkv.slice(1, 0, queries),
                                 has_prefix ? keys.all_gather(slots) : slots, options);
  }

  Linear qkv_;
  std::vector<Norm> norms_;  // of queries and keys
  const ops::Weight* sinks_ = nullptr;
};

}  // namespace

std::unique_ptr<Mixer> make_gqa(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                                int64_t layer) {
  return std::make_unique<Attention>(parameters, spec, width, layer);
}

}  // namespace burnish::nn
