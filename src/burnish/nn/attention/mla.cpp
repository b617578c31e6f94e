// Training widens the latent vectors into each head's keys and values. Generation caches only the
// latent vectors, and moves the widening onto the queries and the result, so that all heads attend
// to the same short rows. So does training, where an indexer picks the rows.

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "burnish/nn/attention/indexer.h"
#include "burnish/nn/attention/mixer.h"
#include "burnish/ops/attention/sparse_attention.h"

namespace burnish::nn {
namespace {

/// rows[tokens, heads, in] times each head's matrix. Many CPUs are slow at this in a narrow type.
Tensor through_heads(const Tensor& rows, const Tensor& matrices) {
  const at::ScalarType type =
      rows.is_cpu() && matrices.scalar_type() == at::kFloat ? at::kFloat : rows.scalar_type();
  return rows.to(type).transpose(0, 1).bmm(matrices.to(type)).transpose(0, 1).to(rows.dtype());
}

class LatentAttention final : public Mixer {
 public:
  LatentAttention(Parameters& parameters, const AttentionSpec& spec, int64_t width, int64_t layer)
      : Mixer(parameters, spec, layer),
        latent_(*spec_.mla),
        still_(spec.head_dim - latent_.qk_rope_head_dim),
        query_up_(parameters, latent_.q_b_proj,
                  latent_.q_lora_rank > 0 ? latent_.q_lora_rank : width,
                  {spec.num_heads * spec.head_dim}, Sharding::kColumnParallel),
        down_(parameters, latent_.kv_a_proj, width,
              {latent_.kv_lora_rank + latent_.qk_rope_head_dim}),
        norm_(parameters, latent_.kv_a_layernorm, {latent_.kv_lora_rank}),
        up_(parameters, latent_.kv_b_proj, latent_.kv_lora_rank,
            {spec.num_heads * (still_ + spec.v_head_dim)}, Sharding::kColumnParallel) {
    up_.require_low_rank_adapters();
    if (latent_.q_lora_rank == 0) return;
    query_down_.emplace(parameters, latent_.q_a_proj, width, std::vector{latent_.q_lora_rank});
    query_norm_.emplace(parameters, latent_.q_a_layernorm, std::vector{latent_.q_lora_rank});
    if (!spec.indexer) return;
    indexer_ = Indexer::make(parameters, *spec.indexer, width, latent_.q_lora_rank, layer,
                             latent_.kv_lora_rank + latent_.qk_rope_head_dim);
  }

  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx) const override {
    const Tensor& angles = ctx.mixer->cos_sin.at(*spec_.rotary);
    const Tensor narrow = query_down_ ? query_norm_->forward(query_down_->forward(x, ctx)) : x;
    const Tensor q = ops::rope(query_up_.forward(narrow, ctx), angles, spec_.num_heads,
                               {spec_.head_dim, still_, spec_.rope_interleaved});
    const Tensors parts =
        down_.forward(x, ctx).split_with_sizes({latent_.kv_lora_rank, latent_.qk_rope_head_dim}, 1);
    const Tensor latent = norm_.forward(parts[0]);
    const Tensor turned = ops::rope(parts[1], angles, 1, {.interleaved = spec_.rope_interleaved});
    if (indexer_ && (ctx.mixer->cache != nullptr || indexer_->is_selective(ctx)))
      return picked(q, latent, turned, indexer_->select(x, narrow, angles, ctx), ctx);
    return ctx.mixer->cache == nullptr ? widened(q, latent, turned, ctx)
                                       : absorbed(q, latent, turned, ctx);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override {
    std::vector<Adaptable*> all{&query_up_, &down_, &up_};
    if (query_down_) all.push_back(&*query_down_);
    return all;
  }

 private:
  [[nodiscard]] Tensor widened(const Tensor& q, const Tensor& latent, const Tensor& turned,
                               const ForwardContext& ctx) const {
    Tensors kv = up_.forward(latent, ctx)
                     .unflatten(1, {spec_.num_heads, -1})
                     .split_with_sizes({still_, spec_.v_head_dim}, 2);
    const Tensor k = at::cat({kv[0], turned.unsqueeze(1).expand({-1, spec_.num_heads, -1})}, 2);
    ops::AttentionOptions options = attention_options(ctx, q.size(0));
    // Flash attention takes only values that are as wide as the keys.
    const bool pads = !q.is_cpu() && spec_.v_head_dim < spec_.head_dim;
    if (pads) {
      kv[1] = at::constant_pad_nd(kv[1], {0, spec_.head_dim - spec_.v_head_dim});
      options.v_head_dim = 0;
    }
    const Tensor out = ops::attention(at::cat({q, k.flatten(1), kv[1].flatten(1)}, 1), options,
                                      ctx.mixer->kv_exchange);
    return pads ? out.unflatten(1, {spec_.num_heads, -1}).narrow(2, 0, spec_.v_head_dim).flatten(1)
                : out;
  }

  /// Calls `attend` with each head's query for the latent vector, and then for the part that turns.
  template <class Attend>
  [[nodiscard]] Tensor absorbing(const Tensor& q, const Tensor& matrix,
                                 const Attend& attend) const {
    const Tensors up =
        matrix.unflatten(0, {spec_.num_heads, -1}).split_with_sizes({still_, spec_.v_head_dim}, 1);
    const Tensors queries = q.unflatten(1, {spec_.num_heads, -1})
                                .split_with_sizes({still_, latent_.qk_rope_head_dim}, 2);
    const Tensor out = attend(through_heads(queries[0], up[0]), queries[1]);
    return through_heads(out.unflatten(1, {spec_.num_heads, -1}), up[1].mT()).flatten(1);
  }

  [[nodiscard]] Tensor absorbed(const Tensor& q, const Tensor& latent, const Tensor& turned,
                                const ForwardContext& ctx) const {
    ops::AttentionOptions options = attention_options(ctx, q.size(0));
    options.num_kv_heads = 1;
    options.head_dim = spec_.cache_width();
    options.v_head_dim = latent_.kv_lora_rank;
    return absorbing(
        q, up_.merged(q.scalar_type()), [&](const Tensor& still, const Tensor& turning) {
          return ops::cached_attention(at::cat({turning, still}, 2).flatten(1),
                                       append_to_cache(at::cat({turned, latent}, 1), ctx), options);
        });
  }

  [[nodiscard]] Tensor picked(const Tensor& q, const Tensor& latent, const Tensor& turned,
                              const Tensor& chosen, const ForwardContext& ctx) const {
    const Linear::Factors up = ctx.mixer->cache != nullptr
                                   ? Linear::Factors{latent, up_.merged(q.scalar_type())}
                                   : up_.factors(latent, ctx);
    return absorbing(q, up.matrix, [&](const Tensor& still, const Tensor& turning) {
      return ops::sparse_attention(at::cat({still, turning}, 2).flatten(1),
                                   keys_by_slot(at::cat({up.input, turned}, 1), ctx, layer_, 0),
                                   chosen, {up.input.size(1), spec_.scale});
    });
  }

  const MlaSpec& latent_;
  int64_t still_;  // the elements of a key that do not turn
  Linear query_up_;
  Linear down_;
  Norm norm_;
  Linear up_;
  std::optional<Linear> query_down_;
  std::optional<Norm> query_norm_;
  std::optional<Indexer> indexer_;
};

}  // namespace

std::unique_ptr<Mixer> make_mla(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                                int64_t layer) {
  return std::make_unique<LatentAttention>(parameters, spec, width, layer);
}

}  // namespace burnish::nn
