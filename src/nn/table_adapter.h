#pragma once

#include "burnish/nn/adapter.h"

namespace burnish::nn {

/// What trains of the embedding or the head. At most one of the three is set.
struct TableSpec {
  bool whole = false;
  std::optional<LoraSpec> lora;
  std::vector<int64_t> tokens;  // whose rows train

  [[nodiscard]] bool any() const { return whole || lora || !tokens.empty(); }
};

struct TableSpecs {
  TableSpec embedding;
  TableSpec head;
  bool tied = false;  // the head takes the embedding's adapter, and has none of its own
};

/// The name of the tensor with a table's trained rows.
std::string tokens_name(const std::string& module);
/// LoRA's tensors for an embedding have other names than for a linear module.
std::string table_half_name(const std::string& module, char half);

/// Changes a table that has a row for each token. For a head it adds columns to the table and to
/// the hidden states, so the fused loss still never makes the logits or a changed table.
class TableAdapter {
 public:
  TableAdapter(Parameters& parameters, const std::string& module, std::array<int64_t, 2> shape,
               TableSpec spec, bool is_head);

  /// The table to compute with.
  [[nodiscard]] const ops::Weight* table(const ops::Weight* base) const {
    return spec_.whole ? rows_ : base;
  }
  /// From the fp32 `rows` of that table for `tokens`.
  [[nodiscard]] Tensor looked_up(const Tensor& rows, const std::vector<int64_t>& tokens,
                                 int64_t padding_row) const;
  [[nodiscard]] Tensor widened(const Tensor& hidden, const ops::Weight& table,
                               const Tensor& noise_keys) const;
  /// The head's further columns, if there are any.
  [[nodiscard]] ops::Weight columns() const;
  void fold(int64_t first, const Tensor& rows) const;

 private:
  TableSpec spec_;
  int64_t classes_;
  uint32_t site_;
  std::map<int64_t, int64_t> places_;    // of the tokens
  const ops::Weight* rows_ = nullptr;    // all, those of the tokens, or LoRA's [classes, rank]
  const ops::Weight* across_ = nullptr;  // LoRA's [width, rank]
};

}  // namespace burnish::nn
