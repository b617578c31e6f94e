// A slot holds a token's vector, and beside it the entry of any block that the token completes.
// Both are rows of one table, from which each query picks its window and its entries.

#include <ATen/ops/cat.h>

#include "burnish/nn/attention/indexer.h"
#include "burnish/nn/attention/mixer.h"
#include "burnish/ops/attention/sparse_attention.h"

namespace burnish::nn {
namespace {

class CompressedAttention final : public Mixer {
 public:
  CompressedAttention(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                      int64_t layer)
      : Mixer(parameters, spec, layer),
        own_(*spec_.compressed),
        query_down_(parameters, own_.q_a_proj, width, {own_.q_lora_rank}),
        query_norm_(parameters, own_.q_a_norm, {own_.q_lora_rank}),
        query_up_(parameters, own_.q_b_proj, own_.q_lora_rank, {spec.num_heads * spec.head_dim},
                  Sharding::kColumnParallel),
        head_norm_(parameters, {.eps = own_.q_a_norm.eps}, {spec.head_dim}),
        key_(parameters, own_.kv_proj, width, {spec.head_dim}),
        key_norm_(parameters, own_.kv_norm, {spec.head_dim}),
        groups_(parameters.matrices.add({{own_.o_a_proj + ".weight", spec.output_size()}},
                                        spec.num_heads / spec.num_kv_heads * spec.head_dim, false,
                                        Sharding::kColumnParallel)),
        sinks_(
            parameters.vectors.add({{spec.sinks, spec.num_heads, {}, {.save_dtype = at::kFloat}}},
                                   0, false, Sharding::kColumnParallel)) {
    if (!own_.compressor) return;
    compressor_.emplace(parameters, *own_.compressor, width, layer, spec.head_dim);
    if (!spec.indexer) return;
    indexer_ = Indexer::make(parameters, *spec.indexer, width, own_.q_lora_rank, layer,
                             spec.head_dim + own_.compressor->cache_width());
  }

  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx) const override {
    const ForwardContext::MixerContext& mixing = *ctx.mixer;
    const Tensor& angles = mixing.cos_sin.at(*spec_.rotary);
    const Tensor narrow = query_norm_.forward(query_down_.forward(x, ctx));
    const Tensor q = ops::rope(head_norm_.forward(query_up_.forward(narrow, ctx)), angles,
                               spec_.num_heads, own_.rope);
    const Tensor key = ops::rope(key_norm_.forward(key_.forward(x, ctx)), angles, 1, own_.rope);
    Tensors parts{keys_by_slot(key, ctx, layer_, 0)};
    Tensors slots{mixing.slot_mapping.window(spec_.window.size)};
    const bool cached = mixing.cache != nullptr;
    if (compressor_ &&
        (cached || mixing.slot_mapping.max_length() >= compressor_->spec().compress_rate)) {
      parts.push_back(compressor_->compress(x, angles, ctx));
      slots.push_back(indexer_ ? indexer_->select(x, narrow, angles, ctx)
                               : mixing.slot_mapping.block_ends(compressor_->spec().compress_rate));
    }
    const Tensor table = cached ? mixing.cache->layers.at(layer_) : at::cat(parts, 1);
    for (int64_t part = 0; part < std::ssize(slots); ++part)
      slots[part] =
          (slots[part] * (table.size(1) / spec_.head_dim) + part).where(slots[part].ge(0), -1);
    const Tensor out = ops::sparse_attention(q, table.view({-1, spec_.head_dim}), at::cat(slots, 1),
                                             {spec_.head_dim, spec_.scale, *sinks_});
    const Tensors turn = angles.chunk(2, 1);
    return narrowed(ops::rope(out, at::cat({turn[0], -turn[1]}, 1), spec_.num_heads, own_.rope),
                    ctx);
  }

  [[nodiscard]] std::vector<Adaptable*> adaptables() override {
    std::vector<Adaptable*> all{&query_down_, &query_up_, &key_};
    if (compressor_) all.push_back(&compressor_->linear());
    return all;
  }

 private:
  [[nodiscard]] Tensor narrowed(const Tensor& heads, const ForwardContext& ctx) const {
    Tensors groups = heads.chunk(spec_.num_kv_heads, 1);
    for (int64_t group = 0; group < spec_.num_kv_heads; ++group) {
      const auto own = [&](const Tensor& all) {
        return all.defined() ? all.narrow(0, group * own_.o_lora_rank, own_.o_lora_rank) : all;
      };
      groups[group] = ops::linear(
          groups[group],
          {.weight = {own(groups_->value), own(groups_->grad), groups_->rounding}, .fp8 = ctx.fp8});
    }
    return at::cat(groups, 1);
  }

  const CompressedAttentionSpec& own_;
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
