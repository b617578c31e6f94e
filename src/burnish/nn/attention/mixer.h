#pragma once

#include <memory>

#include "burnish/nn/layers/linear.h"
#include "burnish/nn/layers/norm.h"

namespace burnish::nn {

/// The part of a layer in which tokens meet, up to its output projection.
class Mixer {
 public:
  /// Of the kind that the spec calls for.
  static std::unique_ptr<Mixer> make(Parameters& parameters, const AttentionSpec& spec,
                                     int64_t width, int64_t layer);
  Mixer(const Mixer&) = delete;
  Mixer& operator=(const Mixer&) = delete;
  virtual ~Mixer() = default;

  /// Comes once the rest of the layer is declared. A model's fingerprint depends on that order.
  virtual void declare_last(Parameters& /*parameters*/) {}
  /// [tokens, mixed_width], for this tensor rank's heads.
  [[nodiscard]] virtual Tensor forward(const Tensor& x, const ForwardContext& ctx) const = 0;
  [[nodiscard]] virtual std::vector<Adaptable*> adaptables() = 0;

 protected:
  Mixer(const Parameters& parameters, AttentionSpec spec, int64_t layer);

  /// For softmax attention, by so many queries.
  [[nodiscard]] ops::AttentionOptions attention_options(const ForwardContext& ctx,
                                                        int64_t queries) const;
  /// Puts the tokens' rows in the cache, and returns its slots that the pass can see.
  [[nodiscard]] Tensor append_to_cache(const Tensor& rows, const ForwardContext& ctx) const;

  AttentionSpec spec_;  // with this tensor rank's heads
  int64_t layer_;
};

/// Keys a place's dropout.
uint32_t dropout_site(int64_t layer, std::string_view place);

/// The rows of all context ranks' tokens.
Tensor all_gather_context(const Tensor& own, const ForwardContext& ctx);
/// Those, or in generation a layer's cache from `column` on, where the tokens' rows are first put.
Tensor keys_by_slot(const Tensor& own, const ForwardContext& ctx, int64_t layer, int64_t column);

// Each is defined in the file of its kind.
std::unique_ptr<Mixer> make_gqa(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                                int64_t layer);
std::unique_ptr<Mixer> make_mla(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                                int64_t layer);
std::unique_ptr<Mixer> make_compressed_attention(Parameters& parameters, const AttentionSpec& spec,
                                                 int64_t width, int64_t layer);
std::unique_ptr<Mixer> make_linear_attention(Parameters& parameters, const AttentionSpec& spec,
                                             int64_t width, int64_t layer);

}  // namespace burnish::nn
