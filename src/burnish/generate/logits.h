#pragma once

#include "burnish/generate/generate.h"

/// What a model makes of whole rows, with nothing generated.
namespace burnish::generate {

/// fp32 [tokens of all rows, vocabulary].
Tensor all_logits(const nn::Decoder& model, const std::vector<Tokens>& rows,
                  const std::vector<data::Images>& pictures = {});

/// A classifier's score for each row, taken at its last token that is not `padding`.
std::vector<float> classifier_scores(const nn::Decoder& model, const std::vector<Tokens>& rows,
                                     std::optional<int64_t> padding);

}  // namespace burnish::generate
