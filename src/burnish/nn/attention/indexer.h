#pragma once

#include "burnish/nn/attention/compressor.h"
#include "burnish/nn/attention/mixer_kind.h"

namespace burnish::nn {

/// The indexer of DeepSeek Sparse Attention. It scores every earlier entry with a few cheap heads,
/// so that attention reads only each query's top k.
class Indexer {
 public:
  /// Uses the layer's KV cache from `column` on.
  static Indexer make(Parameters& parameters, const IndexerSpec& spec, int64_t hidden_size,
                      int64_t q_lora_rank, int64_t layer, int64_t column);

  /// Per token: the int32 slots that attention saves for backward.
  static double saved_bytes(const IndexerSpec& spec) { return 4.0 * spec.top_k; }
  /// The temporaries of `select`, in a document of `length` tokens.
  static double workspace_bytes(const IndexerSpec& spec, double length, at::Device device);
  /// Its keys, which `select` all-gathers only if it is selective.
  static MixerKind::AllGather all_gather(const IndexerSpec& spec) {
    return {.width = Compressor::gathered_width(spec.keys), .has_grad = false};
  }

  /// Whether a document of `length` tokens has more than top_k entries.
  static bool is_selective(const IndexerSpec& spec, double length) {
    return static_cast<int64_t>(length) / spec.keys.compress_rate > spec.top_k;
  }
  /// Whether any query of the batch sees more than top_k entries.
  [[nodiscard]] bool is_selective(const ForwardContext& ctx) const {
    return ctx.mixer->slot_mapping.max_length() / keys_.spec().compress_rate > top_k_;
  }
  /// int32 [queries, top_k or fewer]: the slots of each query's best entries, or -1.
  [[nodiscard]] Tensor select(const Tensor& x, const Tensor& q_latent, const Tensor& cos_sin,
                              ForwardContext ctx) const;

 private:
  Indexer(Parameters& parameters, const IndexerSpec& spec, int64_t hidden_size, int64_t q_lora_rank,
          int64_t layer, int64_t column);

  int64_t num_heads_;
  int64_t top_k_;
  Linear query_;
  Linear weights_;
  Compressor keys_;
};

}  // namespace burnish::nn
