#include "burnish/generate/generate.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/data/model_limits.h"
#include "burnish/nn/vision/image_tokens.h"

namespace burnish::generate {

GenerateOptions GenerateOptions::from_json(const std::string& text) {
  const Fields fields = Fields::parse(text, "Options");
  GenerateOptions options;
  options.max_new_tokens = fields.size("max_new_tokens", options.max_new_tokens);
  fields.update("stop_token_ids", options.stop_token_ids);
  options.seed = fields.get<int64_t>("seed", 0);
  options.sampling = options.sampling.updated(fields);
  fields.update("max_rows", options.max_batch_size);
  if (options.max_batch_size < 0) fields.fail("max_rows", "must not be negative");
  fields.reject_unknown();
  return options;
}

void check_sequences(const nn::DecoderSpec& spec, const std::vector<Tokens>& sequences,
                     const std::vector<data::Images>& images) {
  expect(images.empty() || images.size() == sequences.size(),
         "generate: got {} sequences, but images for {}", sequences.size(), images.size());
  for (size_t index = 0; index < sequences.size(); ++index) {
    require(!sequences[index].empty(), "Prompt {} is empty. Give it at least one token.",
            index + 1);
    const auto [min_id, max_id] = std::ranges::minmax(sequences[index]);
    if (min_id < 0 || max_id >= spec.vocab_size)
      data::reject_token_id(formatted("Prompt {}", index + 1), min_id < 0 ? min_id : max_id,
                            spec.vocab_size);
    const int64_t length = std::ssize(sequences[index]);
    require(length <= spec.learned_positions.value_or(length),
            "Prompt {} has {} tokens, but the model has only {} positions. Shorten it.", index + 1,
            length, spec.learned_positions.value_or(0));
    if (images.empty()) continue;
    data::Batch batch;
    batch.append(sequences[index]);
    batch.add_images(images[index], 0);
    nn::validate_images(spec, batch, formatted("Prompt {}", index + 1));
  }
}

std::vector<data::Images> match_images(const nn::DecoderSpec& spec,
                                       const std::vector<Tokens>& sequences,
                                       std::vector<data::ImageInfo> infos, Tensors pixels) {
  const std::vector<int64_t> sequence_of = nn::locate_images(spec, sequences, infos);
  std::vector<data::Images> by_sequence(sequences.size());
  for (const data::Image& image :
       data::ImageStore::from_pixels(std::move(infos), std::move(pixels)))
    by_sequence[sequence_of[image.index]].push_back(image);
  for (data::Images& local : by_sequence) std::ranges::sort(local, {}, &data::Image::first);
  return by_sequence;
}

void require_supported_layout(const comm::ParallelDims& dims, const std::string& method) {
  if (!dims.is_model_parallel()) return;
  comm::ParallelDims suggestion = dims;
  suggestion.tp = suggestion.pp = suggestion.cp = 1;
  suggestion.zero_stage = 3;
  dims.reject_layout(
      method + " generates, which tensor, pipeline and context parallelism do not support",
      suggestion);
}

std::vector<Completion> generate_distributed(const comm::Group& ranks, const nn::Backbone& model,
                                             const std::vector<Tokens>& prompts,
                                             GenerateOptions options, const OnToken& on_token) {
  if (ranks.is_single_rank()) return generate_completions(model, prompts, options, on_token);
  const comm::Range local = ranks.shard_range(std::ssize(prompts));
  options.first_sequence += local.first;
  if (const auto all = options.images.begin(); !options.images.empty())
    options.images = std::vector(all + local.first, all + local.end());
  const auto on_local_token = [&](int64_t index, int32_t token) {
    return !on_token || on_token(local.first + index, token);
  };
  // Each completion is serialized as its length, `stopped`, and then (token, log-prob) pairs.
  std::vector<int32_t> words;
  for (const Completion& completion :
       generate_completions(model, {prompts.begin() + local.first, prompts.begin() + local.end()},
                            options, on_local_token)) {
    words.insert(words.end(),
                 {static_cast<int32_t>(completion.tokens.size()), completion.stopped ? 1 : 0});
    for (size_t i = 0; i < completion.tokens.size(); ++i)
      words.insert(words.end(),
                   {completion.tokens[i], std::bit_cast<int32_t>(completion.log_probs[i])});
  }
  std::vector<Completion> all;
  for (const std::vector<int32_t>& other :
       ranks.all_gather_object("gathering completions", words)) {
    for (auto word = other.begin(); word != other.end();) {
      Completion& completion = all.emplace_back();
      const int32_t length = *word++;
      completion.stopped = *word++ != 0;
      for (int32_t i = 0; i < length; ++i) {
        completion.tokens.push_back(*word++);
        completion.log_probs.push_back(std::bit_cast<float>(*word++));
      }
    }
  }
  return all;
}

std::vector<Tokens> generate(const nn::Backbone& model, const std::vector<Tokens>& prompts,
                             const GenerateOptions& options, const OnToken& on_token) {
  std::vector<Tokens> tokens;
  for (Completion& completion : generate_completions(model, prompts, options, on_token)) {
    tokens.push_back(std::move(completion.tokens));
  }
  return tokens;
}

}  // namespace burnish::generate
