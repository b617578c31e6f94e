// Linear attention, which carries a state from token to token. Where the context is split, each
// rank projects its own tokens, but scans all.

#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include <cmath>

#include "burnish/nn/mixer.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/convolution.h"
#include "burnish/ops/device.h"
#include "burnish/ops/scan.h"

namespace burnish::nn {
namespace {

Tensor own_tokens(const Tensor& all, const Pass& pass) {
  return pass.mixing->keys.gather ? all.index_select(0, pass.mixing->own_tokens) : all;
}

/// Some columns of a layer's states.
ops::Memory memory_of(const Pass& pass, int64_t layer, int64_t first, int64_t end) {
  const Pass::Mixing& mixing = *pass.mixing;
  if (mixing.cache == nullptr) return {};
  return {mixing.cache->states.at(layer).slice(1, first, end), mixing.state_rows, mixing.decoding};
}

Tensor by_head(const Tensor& x, int64_t heads) { return x.unflatten(1, {heads, -1}); }

/// q, k, v, the output's gate, the rate and the decay's step.
std::vector<int64_t> delta_widths(const AttentionSpec& spec) {
  const int64_t keys = spec.kv_heads * spec.head_dim;
  const int64_t values = spec.heads * spec.value_dim;
  return {keys, keys, values, values, spec.heads, spec.heads};
}

std::vector<int64_t> projected_widths(const AttentionSpec& spec) {
  std::vector<int64_t> widths = delta_widths(spec);
  if (spec.delta->by_key_head) widths = {2 * (widths[0] + widths[2]), 2 * spec.heads};
  return widths;
}

class GatedDelta final : public Mixer {
 public:
  GatedDelta(Parameters& parameters, const AttentionSpec& spec, int64_t width, int64_t layer)
      : Mixer(parameters, spec, layer),
        in_(parameters, spec.qkv, width, projected_widths(spec), Cut::kRows),
        to_unit_length_(parameters, {.eps = 1e-6 / static_cast<double>(spec.head_dim)},
                        {spec.head_dim}),
        norm_(parameters, spec.delta->norm, {spec.value_dim}) {
    const DeltaSpec& delta = *spec.delta;
    const std::vector<int64_t> widths = delta_widths(spec);
    const int64_t channels = 2 * widths[0] + widths[2];
    const auto declare = [&](const Part& part) {
      return parameters.vectors.add({part}, 0, false, Cut::kRows);
    };
    taps_ = declare({delta.convolution + ".weight",
                     channels * delta.taps,
                     {widths[0] * delta.taps, widths[1] * delta.taps, widths[2] * delta.taps},
                     {Traits::kRandom, {channels, 1, delta.taps}}});
    log_decay_ = declare({delta.log_decay, spec.heads, {}, {Traits::kLogOfUniform}});
    step_bias_ = declare({delta.step_bias, spec.heads, {}, {Traits::kOne}});
  }

  [[nodiscard]] Tensor mix(const Tensor& x, const Pass& pass) const override {
    const auto [mixed, gate, controls] = sections(in_.forward(x, pass));
    const ops::Documents& documents = pass.mixing->documents;
    const int64_t state = spec_.heads * spec_.head_dim * spec_.value_dim;
    const Tensor taps = ops::leaf(*taps_).view({-1, spec_.delta->taps}).t();
    const Tensor convolved = ops::convolution(all_tokens(mixed, pass), taps, documents,
                                              memory_of(pass, layer_, state, spec_.state_size()));
    const std::vector<int64_t> widths = delta_widths(spec_);
    const Tensors qkv = ops::activation(convolved, ops::Activation::kSilu, false)
                            .split_with_sizes({widths[0], widths[1], widths[2]}, 1);
    const Tensors steps = all_tokens(controls, pass).to(at::kFloat).chunk(2, 1);
    const double unit = 1 / std::sqrt(spec_.head_dim);
    const Tensor out =
        ops::scan({by_head(to_unit_length_.forward(qkv[0], unit * spec_.scale), spec_.kv_heads),
                   by_head(to_unit_length_.forward(qkv[1], unit), spec_.kv_heads),
                   by_head(qkv[2], spec_.heads),
                   at::softplus(steps[1] + ops::leaf(*step_bias_)) * -ops::leaf(*log_decay_).exp(),
                   steps[0].sigmoid()},
                  true, documents, memory_of(pass, layer_, 0, state));
    return ops::activation(at::cat({gate, norm_.forward(own_tokens(out.flatten(1), pass))}, 1),
                           ops::Activation::kSilu, true);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override { return {&in_}; }

 private:
  /// q, k and v side by side; the gate; and the rate beside the step.
  [[nodiscard]] std::array<Tensor, 3> sections(const Tensor& projected) const {
    const std::vector<int64_t> widths = delta_widths(spec_);
    if (!spec_.delta->by_key_head) {
      const Tensors parts =
          projected.split_with_sizes({2 * widths[0] + widths[2], widths[3], 2 * spec_.heads}, 1);
      return {parts[0], parts[1], parts[2]};
    }
    const Tensors both = projected.split_with_sizes(projected_widths(spec_), 1);
    const int64_t values = widths[2] / spec_.kv_heads;
    const Tensors parts =
        by_head(both[0], spec_.kv_heads)
            .split_with_sizes({spec_.head_dim, spec_.head_dim, values, values}, 2);
    return {at::cat({parts[0].flatten(1), parts[1].flatten(1), parts[2].flatten(1)}, 1),
            parts[3].flatten(1),
            both[1].unflatten(1, {spec_.kv_heads, 2, -1}).transpose(1, 2).flatten(1)};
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
        in_(parameters, spec.qkv, width,
            {3 * spec.heads * spec.head_dim, spec.heads * spec.head_dim}, Cut::kRows),
        norm_(parameters, spec.fading->norm, {spec.heads * spec.head_dim}, Cut::kRows) {}

  [[nodiscard]] Tensor mix(const Tensor& x, const Pass& pass) const override {
    const int64_t width = spec_.heads * spec_.head_dim;
    const Tensors parts = in_.forward(x, pass).split_with_sizes({3 * width, width}, 1);
    const Tensors qkv = all_tokens(ops::activation(parts[0], ops::Activation::kSilu, false), pass)
                            .unflatten(1, {spec_.heads, 3, -1})
                            .unbind(2);
    const Tensor decays = pass.tensor.part_of(ops::to_tensor(spec_.fading->log_decays, x.device()))
                              .expand({qkv[0].size(0), -1});
    const Tensor out =
        ops::scan({qkv[0], qkv[1], qkv[2], decays, decays.new_ones(decays.sizes())}, false,
                  pass.mixing->documents, memory_of(pass, layer_, 0, spec_.state_size()));
    return norm_.forward(own_tokens(out.flatten(1), pass)) * parts[1].sigmoid();
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override { return {&in_}; }

 private:
  Linear in_;
  Norm norm_;
};

}  // namespace

std::unique_ptr<Mixer> make_recurrence(Parameters& parameters, const AttentionSpec& spec,
                                       int64_t width, int64_t layer) {
  if (spec.delta) return std::make_unique<GatedDelta>(parameters, spec, width, layer);
  return std::make_unique<Fading>(parameters, spec, width, layer);
}

}  // namespace burnish::nn
