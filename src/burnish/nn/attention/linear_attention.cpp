// Linear attention, which carries a state from token to token. Where the context is split, each
// rank projects its own tokens, but scans all.

#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include <cmath>

#include "burnish/nn/attention/mixer.h"
#include "burnish/ops/attention/causal_conv1d.h"
#include "burnish/ops/attention/scan.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::nn {
namespace {

Tensor own_tokens(const Tensor& all, const ForwardContext& ctx) {
  return ctx.mixer->kv_exchange.all_gather ? all.index_select(0, ctx.mixer->local_tokens) : all;
}

/// Some columns of a layer's states.
ops::RecurrentCache memory_of(const ForwardContext& ctx, int64_t layer, int64_t first,
                              int64_t end) {
  const ForwardContext::MixerContext& mixing = *ctx.mixer;
  if (mixing.cache == nullptr) return {};
  return {mixing.cache->states.at(layer).slice(1, first, end), mixing.state_rows, mixing.decoding};
}

Tensor by_head(const Tensor& x, int64_t heads) { return x.unflatten(1, {heads, -1}); }

/// q, k, v, the output's gate, the rate and the decay's step.
std::vector<int64_t> delta_widths(const AttentionSpec& spec) {
  const int64_t keys = spec.num_kv_heads * spec.head_dim;
  const int64_t values = spec.num_heads * spec.v_head_dim;
  return {keys, keys, values, values, spec.num_heads, spec.num_heads};
}

std::vector<int64_t> projected_widths(const AttentionSpec& spec) {
  std::vector<int64_t> widths = delta_widths(spec);
  if (spec.gated_delta_net->grouped_by_key_head)
    widths = {2 * (widths[0] + widths[2]), 2 * spec.num_heads};
  return widths;
}

class GatedDelta final : public Mixer {
 public:
  GatedDelta(Parameters& parameters, const AttentionSpec& spec, int64_t width, int64_t layer)
      : Mixer(parameters, spec, layer),
        in_(parameters, spec.qkv_proj, width, projected_widths(spec), Sharding::kColumnParallel),
        to_unit_length_(parameters, {.eps = 1e-6 / static_cast<double>(spec.head_dim)},
                        {spec.head_dim}),
        norm_(parameters, spec.gated_delta_net->norm, {spec.v_head_dim}) {
    const GatedDeltaNetSpec& delta = *spec.gated_delta_net;
    const std::vector<int64_t> widths = delta_widths(spec);
    const int64_t channels = 2 * widths[0] + widths[2];
    const auto declare = [&](const ParamSlice& part) {
      return parameters.vectors.add({part}, 0, false, Sharding::kColumnParallel);
    };
    taps_ = declare({delta.conv1d + ".weight",
                     channels * delta.conv_kernel_size,
                     {widths[0] * delta.conv_kernel_size, widths[1] * delta.conv_kernel_size,
                      widths[2] * delta.conv_kernel_size},
                     {ParamTraits::kRandom, {channels, 1, delta.conv_kernel_size}}});
    log_decay_ = declare({delta.a_log, spec.num_heads, {}, {ParamTraits::kLogUniform}});
    step_bias_ = declare({delta.dt_bias, spec.num_heads, {}, {ParamTraits::kOne}});
  }

  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx) const override {
    const auto [mixed, gate, controls] = sections(in_.forward(x, ctx));
    const ops::Documents& documents = ctx.mixer->documents;
    const int64_t state = spec_.num_heads * spec_.head_dim * spec_.v_head_dim;
    const Tensor taps = ops::leaf(*taps_).view({-1, spec_.gated_delta_net->conv_kernel_size}).t();
    const Tensor convolved = ops::causal_conv1d(all_gather_context(mixed, ctx), taps, documents,
                                                memory_of(ctx, layer_, state, spec_.state_size()));
    const std::vector<int64_t> widths = delta_widths(spec_);
    const Tensors qkv = ops::activation(convolved, ops::Activation::kSilu, false)
                            .split_with_sizes({widths[0], widths[1], widths[2]}, 1);
    const Tensors steps = all_gather_context(controls, ctx).to(at::kFloat).chunk(2, 1);
    const double unit = 1 / std::sqrt(spec_.head_dim);
    const Tensor out =
        ops::scan({by_head(to_unit_length_.forward(qkv[0], unit * spec_.scale), spec_.num_kv_heads),
                   by_head(to_unit_length_.forward(qkv[1], unit), spec_.num_kv_heads),
                   by_head(qkv[2], spec_.num_heads),
                   at::softplus(steps[1] + ops::leaf(*step_bias_)) * -ops::leaf(*log_decay_).exp(),
                   steps[0].sigmoid()},
                  true, documents, memory_of(ctx, layer_, 0, state));
    return ops::activation(at::cat({gate, norm_.forward(own_tokens(out.flatten(1), ctx))}, 1),
                           ops::Activation::kSilu, true);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override { return {&in_}; }

 private:
  /// q, k and v side by side; the gate; and the rate beside the step.
  [[nodiscard]] std::array<Tensor, 3> sections(const Tensor& projected) const {
    const std::vector<int64_t> widths = delta_widths(spec_);
    if (!spec_.gated_delta_net->grouped_by_key_head) {
      const Tensors parts = projected.split_with_sizes(
          {2 * widths[0] + widths[2], widths[3], 2 * spec_.num_heads}, 1);
      return {parts[0], parts[1], parts[2]};
    }
    const Tensors both = projected.split_with_sizes(projected_widths(spec_), 1);
    const int64_t values = widths[2] / spec_.num_kv_heads;
    const Tensors parts =
        by_head(both[0], spec_.num_kv_heads)
            .split_with_sizes({spec_.head_dim, spec_.head_dim, values, values}, 2);
    return {at::cat({parts[0].flatten(1), parts[1].flatten(1), parts[2].flatten(1)}, 1),
            parts[3].flatten(1),
            both[1].unflatten(1, {spec_.num_kv_heads, 2, -1}).transpose(1, 2).flatten(1)};
  }

  Linear in_;
  Norm to_unit_length_;
  Norm norm_;
  const ops::Weight* taps_;
  const ops::Weight* log_decay_;
  const ops::Weight* step_bias_;
};

class Fading final : public Mixer {
 public:
  Fading(Parameters& parameters, const AttentionSpec& spec, int64_t width, int64_t layer)
      : Mixer(parameters, spec, layer),
        in_(parameters, spec.qkv_proj, width,
            {3 * spec.num_heads * spec.head_dim, spec.num_heads * spec.head_dim},
            Sharding::kColumnParallel),
        norm_(parameters, spec.lightning->norm, {spec.num_heads * spec.head_dim},
              Sharding::kColumnParallel) {}

  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx) const override {
    const int64_t width = spec_.num_heads * spec_.head_dim;
    const Tensors parts = in_.forward(x, ctx).split_with_sizes({3 * width, width}, 1);
    const Tensors qkv =
        all_gather_context(ops::activation(parts[0], ops::Activation::kSilu, false), ctx)
            .unflatten(1, {spec_.num_heads, 3, -1})
            .unbind(2);
    const Tensor decays =
        ctx.tensor_group.local_shard(ops::to_tensor(spec_.lightning->log_decays, x.device()))
            .expand({qkv[0].size(0), -1});
    const Tensor out =
        ops::scan({qkv[0], qkv[1], qkv[2], decays, decays.new_ones(decays.sizes())}, false,
                  ctx.mixer->documents, memory_of(ctx, layer_, 0, spec_.state_size()));
    return norm_.forward(own_tokens(out.flatten(1), ctx)) * parts[1].sigmoid();
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override { return {&in_}; }

 private:
  Linear in_;
  Norm norm_;
};

}  // namespace

std::unique_ptr<Mixer> make_linear_attention(Parameters& parameters, const AttentionSpec& spec,
                                             int64_t width, int64_t layer) {
  if (spec.gated_delta_net) return std::make_unique<GatedDelta>(parameters, spec, width, layer);
  return std::make_unique<Fading>(parameters, spec, width, layer);
}

}  // namespace burnish::nn
