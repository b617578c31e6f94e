#pragma once

#include "burnish/nn/peft/adapter.h"

namespace burnish::nn {

/// What trains of the embedding or the head. At most one of the three is set.
struct EmbeddingAdapterSpec {
  bool train_full = false;
  std::optional<LoraSpec> lora;
  std::vector<int64_t> trainable_tokens;  // whose rows train

  [[nodiscard]] bool any() const { return train_full || lora || !trainable_tokens.empty(); }
};

struct EmbeddingAdapterSpecs {
  EmbeddingAdapterSpec embedding;
  EmbeddingAdapterSpec head;
  bool tied = false;  // the head takes the embedding's adapter, and has none of its own
};

/// The name of the tensor with a table's trained rows.
std::string trainable_tokens_name(const std::string& module);
/// LoRA's tensors for an embedding have other names than for a linear module.
std::string lora_embedding_name(const std::string& module, char half);

/// Changes a table that has a row for each token. For a head it adds columns to the table and to
/// the hidden states, so the fused loss still never makes the logits or a changed table.
class EmbeddingAdapter {
 public:
  EmbeddingAdapter(Parameters& parameters, const std::string& module, std::array<int64_t, 2> shape,
                   EmbeddingAdapterSpec spec, bool is_head);

  /// The table to compute with.
  [[nodiscard]] const ops::Weight* weight(const ops::Weight* base) const {
    return spec_.train_full ? rows_ : base;
  }
  /// From the fp32 `rows` of that table for `tokens`.
  [[nodiscard]] Tensor adapt_embeddings(const Tensor& rows, const std::vector<int64_t>& tokens,
                                        int64_t padding_row) const;
  [[nodiscard]] Tensor extend_hidden(const Tensor& hidden, const ops::Weight& table,
                                     const Tensor& noise_keys) const;
  /// The head's further columns, if there are any.
  [[nodiscard]] ops::Weight extra_columns() const;
  void merge_into(int64_t first, const Tensor& rows) const;

 private:
  EmbeddingAdapterSpec spec_;
  int64_t vocab_size_;
  uint32_t dropout_site_;
  std::map<int64_t, int64_t> token_rows_;  // of the tokens
  const ops::Weight* rows_ = nullptr;      // all, those of the tokens, or LoRA's [classes, rank]
  const ops::Weight* hidden_factor_ = nullptr;  // LoRA's [width, rank]
};

}  // namespace burnish::nn
