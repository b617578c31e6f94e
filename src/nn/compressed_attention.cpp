// A slot holds a token's vector, and beside it the entry of any block that the token completes.
// Both are rows of one table, from which each query picks its window and its entries.

#include <ATen/ops/cat.h>

#include "burnish/nn/indexer.h"
#include "burnish/nn/mixer.h"
#include "burnish/ops/sparse_attention.h"

namespace burnish::nn {
namespace {

class CompressedAttention final : public Mixer {
 public:
  CompressedAttention(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                      int64_t layer)
      : Mixer(parameters, spec, layer),
        own_(*spec_.compressed),
        query_down_(parameters, own_.query_down, width, {own_.query_rank}),
        query_norm_(parameters, own_.query_norm, {own_.query_rank}),
        query_up_(parameters, own_.query_up, own_.query_rank, {spec.heads * spec.head_dim},
                  Cut::kRows),
        head_norm_(parameters, {.eps = own_.query_norm.eps}, {spec.head_dim}),
        key_(parameters, own_.key, width, {spec.head_dim}),
        key_norm_(parameters, own_.key_norm, {spec.head_dim}),
        groups_(parameters.matrices.add({{own_.groups + ".weight", spec.mixed_width()}},
                                        spec.heads / spec.kv_heads * spec.head_dim, false,
                                        Cut::kRows)),
        sinks_(parameters.vectors.add({{spec.sinks, spec.heads, {}, {.saved_as = at::kFloat}}}, 0,
                                      false, Cut::kRows)) {
    if (!own_.compressor) return;
    compressor_.emplace(parameters, *own_.compressor, width, layer, spec.head_dim);
    if (!spec.indexer) return;
    indexer_ = Indexer::make(parameters, *spec.indexer, width, own_.query_rank, layer,
                             spec.head_dim + own_.compressor->cache_width());
  }

  [[nodiscard]] Tensor mix(const Tensor& x, const Pass& pass) const override {
    const Pass::Mixing& mixing = *pass.mixing;
    const Tensor& angles = mixing.angles.at(*spec_.rotary);
    const Tensor narrow = query_norm_.forward(query_down_.forward(x, pass));
    const Tensor q = ops::rope(head_norm_.forward(query_up_.forward(narrow, pass)), angles,
                               spec_.heads, own_.turn);
    const Tensor key = ops::rope(key_norm_.forward(key_.forward(x, pass)), angles, 1, own_.turn);
    Tensors parts{by_slot(key, pass, layer_, 0)};
    Tensors slots{mixing.lineage.window(spec_.reach.window)};
    const bool cached = mixing.cache != nullptr;
    if (compressor_ && (cached || mixing.lineage.longest() >= compressor_->spec().rate)) {
      parts.push_back(compressor_->entries(x, angles, pass));
      slots.push_back(indexer_ ? indexer_->choose(x, narrow, angles, pass)
                               : mixing.lineage.block_ends(compressor_->spec().rate));
    }
    const Tensor table = cached ? mixing.cache->layers.at(layer_) : at::cat(parts, 1);
    for (int64_t part = 0; part < std::ssize(slots); ++part)
      slots[part] =
          (slots[part] * (table.size(1) / spec_.head_dim) + part).where(slots[part].ge(0), -1);
    const Tensor out = ops::sparse_attention(q, table.view({-1, spec_.head_dim}), at::cat(slots, 1),
                                             {spec_.head_dim, spec_.scale, *sinks_});
    const Tensors turn = angles.chunk(2, 1);
    return narrowed(ops::rope(out, at::cat({turn[0], -turn[1]}, 1), spec_.heads, own_.turn), pass);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override {
    std::vector<Adaptable*> all{&query_down_, &query_up_, &key_};
    if (compressor_) all.push_back(&compressor_->linear());
    return all;
  }

 private:
  [[nodiscard]] Tensor narrowed(const Tensor& heads, const Pass& pass) const {
    Tensors groups = heads.chunk(spec_.kv_heads, 1);
    for (int64_t group = 0; group < spec_.kv_heads; ++group) {
      const auto own = [&](const Tensor& all) {
        return all.defined() ? all.narrow(0, group * own_.group_rank, own_.group_rank) : all;
      };
      groups[group] = ops::linear(
          groups[group],
          {.weight = {own(groups_->value), own(groups_->grad), groups_->dither}, .fp8 = pass.fp8});
    }
    return at::cat(groups, 1);
  }

  const CompressedSpec& own_;
  Linear query_down_;
  Norm query_norm_;
  Linear query_up_;
  Norm head_norm_;
  Linear key_;
  Norm key_norm_;
  const ops::Weight* groups_;
  const ops::Weight* sinks_;
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;
};

}  // namespace

std::unique_ptr<Mixer> make_compressed_attention(Parameters& parameters, const AttentionSpec& spec,
                                                 int64_t width, int64_t layer) {
  return std::make_unique<CompressedAttention>(parameters, spec, width, layer);
}

}  // namespace burnish::nn
