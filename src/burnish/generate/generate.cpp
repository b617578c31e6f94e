#include "burnish/generate/generate.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/data/model_limits.h"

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

void check_sequences(const nn::DecoderSpec& spec, const std::vector<Tokens>& rows,
                     const std::vector<data::Images>& pictures) {
  expect(pictures.empty() || pictures.size() == rows.size(),
         "generate: {} rows, and pictures for {}", rows.size(), pictures.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    require(!rows[row].empty(), "Prompt {} is empty. Give it at least one token.", row + 1);
    const auto [least, most] = std::ranges::minmax(rows[row]);
    if (least < 0 || most >= spec.vocab_size)
      data::reject_token_id(formatted("Prompt {}", row + 1), least < 0 ? least : most,
                            spec.vocab_size);
    const int64_t length = std::ssize(rows[row]);
    require(length <= spec.learned_positions.value_or(length),
            "Prompt {} has {} tokens, but the model has only {} positions. Shorten it.", row + 1,
            length, spec.learned_positions.value_or(0));
    if (pictures.empty()) continue;
    data::Batch batch;
    batch.append(rows[row]);
    batch.add_images(pictures[row], 0);
    nn::validate_images(spec, batch, formatted("Prompt {}", row + 1));
  }
}

std::vector<data::Images> match_images(const nn::DecoderSpec& spec, const std::vector<Tokens>& rows,
                                       std::vector<data::ImageInfo> facts, Tensors pixels) {
  const std::vector<int64_t> row_of = nn::locate_images(spec, rows, facts);
  std::vector<data::Images> by_row(rows.size());
  for (const data::Image& picture :
       data::ImageStore::from_pixels(std::move(facts), std::move(pixels)))
    by_row[row_of[picture.index]].push_back(picture);
  for (data::Images& own : by_row) std::ranges::sort(own, {}, &data::Image::first);
  return by_row;
}

void require_supported_layout(const comm::ParallelDims& layout, const std::string& method) {
  if (!layout.is_model_parallel()) return;
  comm::ParallelDims whole = layout;
  whole.tp = whole.pp = whole.cp = 1;
  whole.zero_stage = 3;
  layout.reject_layout(method + " generates, for which each rank must run the whole model", whole);
}

std::vector<Completion> generate_distributed(const comm::Group& ranks, const nn::Decoder& model,
                                             const std::vector<Tokens>& prompts,
                                             GenerateOptions options, const OnToken& on_token) {
  if (ranks.is_single_rank()) return generate_completions(model, prompts, options, on_token);
  const comm::Range own = ranks.shard_range(std::ssize(prompts));
  options.first_sequence = own.first;
  if (const auto all = options.images.begin(); !options.images.empty())
    options.images = std::vector(all + own.first, all + own.end());
  const auto tell = [&](int64_t row, int32_t token) {
    return !on_token || on_token(own.first + row, token);
  };
  // For each completion: its length, whether it stopped, and then each token and log-probability.
  std::vector<int32_t> words;
  for (const Completion& completion : generate_completions(
           model, {prompts.begin() + own.first, prompts.begin() + own.end()}, options, tell)) {
    words.insert(words.end(),
                 {static_cast<int32_t>(completion.tokens.size()), completion.stopped ? 1 : 0});
    for (size_t i = 0; i < completion.tokens.size(); ++i)
      words.insert(words.end(),
                   {completion.tokens[i], std::bit_cast<int32_t>(completion.log_probs[i])});
  }
  std::vector<Completion> all;
  for (const std::vector<int32_t>& theirs : ranks.all_gather_object("sharing completions", words)) {
    for (auto word = theirs.begin(); word != theirs.end();) {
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

std::vector<Tokens> generate(const nn::Decoder& model, const std::vector<Tokens>& prompts,
                             const GenerateOptions& options, const OnToken& on_token) {
  std::vector<Tokens> answers;
  for (Completion& completion : generate_completions(model, prompts, options, on_token)) {
    answers.push_back(std::move(completion.tokens));
  }
  return answers;
}

}  // namespace burnish::generate
