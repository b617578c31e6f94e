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
  SamplingParams sampling;
  std::vector<int64_t> stop_token_ids;
  uint64_t seed = 0;           // a draw depends on this, the row and the token's number alone
  int64_t max_batch_size = 0;  // that are decoded at once; 0 suits the device
  int64_t vocab_limit = 0;     // if not 0, only ids below this are written
  int64_t first_sequence = 0;  // the number that the first row's draws go by
  /// Under ZeRO 3: if they fit, the weights are gathered once, and not anew for each token.
  bool keep_unsharded = false;
  std::vector<data::Images> images;  // for each prompt, or empty

  static GenerateOptions from_json(const std::string& text);
};

/// The rows that are decoded at once, unless the options or the memory say otherwise.
int64_t default_max_batch_size(at::Device device);

/// Told of each new token. Returning false ends that row.
using OnToken = std::function<bool(int64_t row, int32_t token)>;

struct Completion {
  Tokens tokens;  // the new ones, stop token included
  std::vector<float> log_probs;
  bool stopped = false;  // by a stop token or by `on_token`, as against by its length
};

/// Continues the prompts on the model's live weights. Rows leave the batch as they end, and waiting
/// ones take their place. Adjacent rows with the same prompt read and cache it once.
std::vector<Completion> generate_completions(const nn::Decoder& model,
                                             const std::vector<Tokens>& prompts,
                                             const GenerateOptions& options,
                                             const OnToken& on_token = {});
/// Every rank gives all prompts, writes a share of them, and gets all completions.
std::vector<Completion> generate_distributed(const comm::Group& ranks, const nn::Decoder& model,
                                             const std::vector<Tokens>& prompts,
                                             GenerateOptions options, const OnToken& on_token);
/// Refuses a layout under which `method` could not generate.
void require_supported_layout(const comm::ParallelDims& layout, const std::string& method);
/// The completions' tokens alone.
std::vector<Tokens> generate(const nn::Decoder& model, const std::vector<Tokens>& prompts,
                             const GenerateOptions& options, const OnToken& on_token = {});

/// Refuses a row that is empty, too long, outside the vocabulary, or at odds with its pictures.
void check_sequences(const nn::DecoderSpec& spec, const std::vector<Tokens>& rows,
                     const std::vector<data::Images>& pictures = {});

/// Each row's pictures, from a processor's images and clips in the order of their placeholders.
std::vector<data::Images> match_images(const nn::DecoderSpec& spec, const std::vector<Tokens>& rows,
                                       std::vector<data::ImageInfo> facts, Tensors pixels);

}  // namespace burnish::generate
