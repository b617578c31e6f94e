#pragma once

#include <functional>
#include <string>
#include <vector>

#include "burnish/generate/sampling.h"
#include "burnish/nn/decoder.h"

namespace burnish::generate {

using Tokens = std::vector<int32_t>;

struct GenerateOptions {
  int64_t max_new_tokens = 20;
  Sampling sampling;
  std::vector<int64_t> stop_token_ids;
  uint64_t seed = 0;  // a draw depends on this, the row and the token's number alone

  static GenerateOptions from_json(const std::string& text);
};

/// Told of each new token. Returning false ends that row.
using OnToken = std::function<bool(int64_t row, int32_t token)>;

/// Continues the prompts together, with a KV cache. Returns the new tokens, stop token included.
std::vector<Tokens> generate(const nn::Decoder& model, const std::vector<Tokens>& prompts,
                             const GenerateOptions& options, const OnToken& on_token = {});

/// fp32 [tokens of all rows, vocabulary].
Tensor all_logits(const nn::Decoder& model, const std::vector<Tokens>& rows);

}  // namespace burnish::generate
