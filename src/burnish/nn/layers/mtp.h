#pragma once

#include "burnish/nn/layers/linear.h"
#include "burnish/nn/layers/residual.h"

namespace burnish::nn {

/// What multi-token prediction (MTP, as in DeepSeek-V3) adds around a transformer layer: the
/// projection of the previous hidden state and the next token's embedding, and a final norm.
class MtpLayer {
 public:
  MtpLayer(Parameters& parameters, const MtpSpec& spec, int64_t hidden_size);

  /// Bytes per token that one rank holds for it until backward, beyond its TransformerLayer's. They
  /// are never recomputed.
  static double saved_bytes(const DecoderSpec& model, double element_bytes,
                            const comm::ParallelDims& dims);

  /// `hidden` is `previous` after its final norm. `embedded` is [tokens, hidden_size], in fp32.
  [[nodiscard]] Residual project_input(const Residual& previous, const Tensor& hidden,
                                       const Tensor& embedded, const ForwardContext& ctx) const;
  [[nodiscard]] const ResidualBranch& final_norm() const { return final_norm_; }

 private:
  Norm embedding_norm_;
  Norm hidden_norm_;
  Linear eh_proj_;
  std::optional<Linear> h_proj_;
  ResidualBranch final_norm_;
};

}  // namespace burnish::nn
