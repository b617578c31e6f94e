// Training widens the latent vectors into each head's keys and values. Generation caches only the
// latent vectors, and moves the widening onto the queries and the result, so that all heads attend
// to the same short rows. So does training, where an indexer picks the rows.

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "burnish/nn/indexer.h"
#include "burnish/nn/mixer.h"
#include "burnish/ops/sparse_attention.h"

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
        latent_(*spec_.latent),
        still_(spec.head_dim - latent_.rotary_dim),
        query_up_(parameters, latent_.query_up, latent_.query_rank > 0 ? latent_.query_rank : width,
                  {spec.heads * spec.head_dim}, Cut::kRows),
        down_(parameters, latent_.down, width, {latent_.rank + latent_.rotary_dim}),
        norm_(parameters, latent_.norm, {latent_.rank}),
        up_(parameters, latent_.up, latent_.rank, {spec.heads * (still_ + spec.value_dim)},
            Cut::kRows) {
    up_.use_as_factors();
    if (latent_.query_rank == 0) return;
    query_down_.emplace(parameters, latent_.query_down, width, std::vector{latent_.query_rank});
    query_norm_.emplace(parameters, latent_.query_norm, std::vector{latent_.query_rank});
    if (!spec.indexer) return;
    indexer_ = Indexer::make(parameters, *spec.indexer, width, latent_.query_rank, layer,
                             latent_.rank + latent_.rotary_dim);
  }

  [[nodiscard]] Tensor mix(const Tensor& x, const Pass& pass) const override {
    const Tensor& angles = pass.mixing->angles.at(*spec_.rotary);
    const Tensor narrow = query_down_ ? query_norm_->forward(query_down_->forward(x, pass)) : x;
    const Tensor q = ops::rope(query_up_.forward(narrow, pass), angles, spec_.heads,
                               {spec_.head_dim, still_, spec_.interleaved});
    const Tensors parts =
        down_.forward(x, pass).split_with_sizes({latent_.rank, latent_.rotary_dim}, 1);
    const Tensor latent = norm_.forward(parts[0]);
    const Tensor turned = ops::rope(parts[1], angles, 1, {.interleaved = spec_.interleaved});
    if (indexer_ && (pass.mixing->cache != nullptr || indexer_->bites(pass)))
      return picked(q, latent, turned, indexer_->choose(x, narrow, angles, pass), pass);
    return pass.mixing->cache == nullptr ? widened(q, latent, turned, pass)
                                         : absorbed(q, latent, turned, pass);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override {
    std::vector<Adaptable*> all{&query_up_, &down_, &up_};
    if (query_down_) all.push_back(&*query_down_);
    return all;
  }

 private:
  [[nodiscard]] Tensor widened(const Tensor& q, const Tensor& latent, const Tensor& turned,
                               const Pass& pass) const {
    Tensors kv = up_.forward(latent, pass)
                     .unflatten(1, {spec_.heads, -1})
                     .split_with_sizes({still_, spec_.value_dim}, 2);
    const Tensor k = at::cat({kv[0], turned.unsqueeze(1).expand({-1, spec_.heads, -1})}, 2);
    ops::AttentionOptions options = options_for(pass, q.size(0));
    // Flash attention takes only values that are as wide as the keys.
    const bool pads = !q.is_cpu() && spec_.value_dim < spec_.head_dim;
    if (pads) {
      kv[1] = at::constant_pad_nd(kv[1], {0, spec_.head_dim - spec_.value_dim});
      options.narrower_values = 0;
    }
    const Tensor out =
        ops::attention(at::cat({q, k.flatten(1), kv[1].flatten(1)}, 1), options, pass.mixing->keys);
    return pads ? out.unflatten(1, {spec_.heads, -1}).narrow(2, 0, spec_.value_dim).flatten(1)
                : out;
  }

  /// Calls `attend` with each head's query for the latent vector, and then for the part that turns.
  template <class Attend>
  [[nodiscard]] Tensor absorbing(const Tensor& q, const Tensor& matrix,
                                 const Attend& attend) const {
    const Tensors up =
        matrix.unflatten(0, {spec_.heads, -1}).split_with_sizes({still_, spec_.value_dim}, 1);
    const Tensors queries =
        q.unflatten(1, {spec_.heads, -1}).split_with_sizes({still_, latent_.rotary_dim}, 2);
    const Tensor out = attend(through_heads(queries[0], up[0]), queries[1]);
    return through_heads(out.unflatten(1, {spec_.heads, -1}), up[1].mT()).flatten(1);
  }

  [[nodiscard]] Tensor absorbed(const Tensor& q, const Tensor& latent, const Tensor& turned,
                                const Pass& pass) const {
    ops::AttentionOptions options = options_for(pass, q.size(0));
    options.kv_heads = 1;
    options.head_dim = spec_.cache_width();
    options.narrower_values = latent_.rank;
    return absorbing(
        q, up_.merged(q.scalar_type()), [&](const Tensor& still, const Tensor& turning) {
          return ops::cached_attention(at::cat({turning, still}, 2).flatten(1),
                                       store(at::cat({turned, latent}, 1), pass), options);
        });
  }

  [[nodiscard]] Tensor picked(const Tensor& q, const Tensor& latent, const Tensor& turned,
                              const Tensor& chosen, const Pass& pass) const {
    const Linear::Factors up = pass.mixing->cache != nullptr
                                   ? Linear::Factors{latent, up_.merged(q.scalar_type())}
                                   : up_.factors(latent, pass);
    return absorbing(q, up.matrix, [&](const Tensor& still, const Tensor& turning) {
      return ops::sparse_attention(at::cat({still, turning}, 2).flatten(1),
                                   by_slot(at::cat({up.input, turned}, 1), pass, layer_, 0), chosen,
                                   {up.input.size(1), spec_.scale});
    });
  }

  const LatentSpec& latent_;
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

std::unique_ptr<Mixer> make_latent_attention(Parameters& parameters, const AttentionSpec& spec,
                                             int64_t width, int64_t layer) {
  return std::make_unique<LatentAttention>(parameters, spec, width, layer);
}

}  // namespace burnish::nn
