#pragma once

#include "burnish/generate/generate.h"

/// Forward passes over whole sequences, without generation.
namespace burnish::generate {

/// fp32 [tokens of all sequences, vocab_size].
Tensor all_logits(const nn::Backbone& model, const std::vector<Tokens>& sequences,
                  const std::vector<data::Images>& images = {});

/// A sequence classifier's score for each sequence, read at its last token that is not padding.
std::vector<float> classifier_scores(const nn::Backbone& model,
                                     const std::vector<Tokens>& sequences,
                                     std::optional<int64_t> pad_token_id);

}  // namespace burnish::generate
