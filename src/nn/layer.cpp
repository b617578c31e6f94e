#include "burnish/nn/layer.h"

#include "burnish/core/hash.h"
#include "burnish/nn/token_split.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/rope.h"

namespace burnish::nn {
namespace {

std::vector<int64_t> qkv_widths(const AttentionSpec& spec) {
  return {spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.kv_heads * spec.head_dim};
}

}  // namespace

Norm::Norm(Parameters& parameters, const NormSpec& spec, int64_t width)
    : eps_(spec.eps),
      weight_(parameters.vectors.add({{spec.name + ".weight", width}})),
      bias_(spec.centred ? parameters.vectors.add({{spec.name + ".bias", width}}) : nullptr) {}

ops::NormWeights Norm::weights() const {
  return {*weight_, bias_ != nullptr ? *bias_ : ops::Weight{}, bias_ != nullptr, eps_};
}

Tensor Residual::sum() const {
  return delta.defined() ? ops::add_into_wider(stream, delta) : stream;
}

Layer::Layer(Parameters& parameters, const LayerSpec& spec, int64_t width, int64_t index)
    : spec_(spec),
      width_(width),
      index_(index),
      attention_norm_(parameters, spec.attention_norm, width),
      qkv_(parameters, spec.attention.qkv, width, qkv_widths(spec.attention), Cut::kRows),
      attention_out_(parameters, spec.attention.out, qkv_widths(spec.attention)[0], {width},
                     Cut::kColumns),
      mlp_norm_(parameters, spec.mlp_norm, width),
      mlp_in_(parameters, spec.mlp.in, width,
              std::vector<int64_t>(spec.mlp.gated ? 2 : 1, spec.mlp.width), Cut::kRows),
      mlp_out_(parameters, spec.mlp.out, spec.mlp.width, {width}, Cut::kColumns) {
  const comm::Group& tensor = parameters.mesh().tensor;
  for (int64_t* size : {&spec_.attention.heads, &spec_.attention.kv_heads, &spec_.mlp.width})
    *size = tensor.range_of(*size).size;
  const AttentionSpec& attention = spec.attention;
  if (attention.query_norm && attention.key_norm) {
    head_norms_ = {{parameters, *attention.query_norm, attention.head_dim},
                   {parameters, *attention.key_norm, attention.head_dim}};
  }
}

uint32_t Layer::site(std::string_view name) const { return Hash().add(index_).add(name).value32(); }

Tensor Layer::attend(const Tensor& x, const Pass& pass) const {
  const AttentionSpec& spec = spec_.attention;
  Tensor qkv = qkv_.forward(x, pass);
  if (head_norms_) {
    qkv = ops::head_norm(qkv, spec.heads, head_norms_->first.weights(),
                         head_norms_->second.weights());
  }
  if (pass.angles.defined()) qkv = ops::rope(qkv, pass.angles, spec.heads + spec.kv_heads);
  ops::Dropout dropout =
      pass.dropout(spec.dropout, site("attention") + pass.tensor.rank() * spec.heads);
  if (pass.attention_noise_keys.defined()) {
    dropout.token_keys = pass.attention_noise_keys;
    dropout.first = dropout.token_keys.numel() - x.size(0);
  }
  const ops::AttentionOptions options{
      spec.heads, spec.kv_heads, spec.head_dim, spec.scale, pass.masks.at(spec.window), dropout};
  if (pass.cache == nullptr) return ops::attention(qkv, options, pass.keys);

  const int64_t queries = spec.heads * spec.head_dim;
  const Tensor stored = pass.cache->layers.at(index_).narrow(0, 0, options.mask.first.numel());
  stored.index_copy_(0, pass.cache_slots, qkv.slice(1, queries));
  return ops::cached_attention(qkv.slice(1, 0, queries), stored, options);
}

Tensor Layer::mlp(const Tensor& x, const Pass& pass, Saving saving) const {
  const auto tile = [this, pass](const Tensor& rows, int64_t first, bool value_wanted) {
    Pass own = pass;
    if (own.noise_keys.defined()) own.noise_keys = own.noise_keys.narrow(0, first, rows.size(0));
    const Tensor inner =
        ops::activation(mlp_in_.forward(rows, own), spec_.mlp.activation, spec_.mlp.gated);
    return mlp_out_.forward(inner, own, value_wanted);
  };
  if (saving == Saving::kAll && c10::GradMode::is_enabled()) return tile(x, 0, true);
  return ops::recompute_in_tiles(x, pass.tile_tokens, tile, saving != Saving::kReplay);
}

Residual Layer::forward(const Residual& in, const Pass& pass, const Tensor& kept_rows,
                        Saving saving) const {
  auto [stream, x] = ops::add_norm(in.stream, in.delta, attention_norm_.weights(), pass.type);
  x = attend(gather_tokens(x, pass.tensor), pass);

  Pass rest{.type = pass.type,
            .noise_keys = pass.noise_keys,
            .fp8 = pass.fp8,
            .tile_tokens = pass.tile_tokens,
            .tensor = pass.tensor};
  if (kept_rows.defined()) {
    for (Tensor* rows : {&stream, &x, &rest.noise_keys}) {
      if (rows->defined()) *rows = rows->index_select(0, kept_rows);
    }
  }
  const auto leave_block = [&](const Tensor& out, std::string_view name) {
    return ops::dropout(sum_and_scatter_tokens(out, pass.tensor),
                        rest.stream_dropout(spec_.residual_dropout, site(name)));
  };
  x = leave_block(attention_out_.forward(x, rest), "attention out");
  const ops::Normed normed = ops::add_norm(stream, x, mlp_norm_.weights(), pass.type);
  return {normed.sum,
          leave_block(mlp(gather_tokens(normed.y, pass.tensor), rest, saving), "mlp out")};
}

SavedBytes Layer::saved_bytes(int64_t element_size) const {
  const std::vector<int64_t> widths = qkv_widths(spec_.attention);
  const int64_t qkv = (widths[0] + widths[1] + widths[2]) * (head_norms_ ? 2 : 1);
  return {spec_.mlp.width * (spec_.mlp.gated ? 3 : 2) * element_size,
          2 * width_ * 4 + (2 * width_ + qkv + widths[0]) * element_size};
}

}  // namespace burnish::nn
