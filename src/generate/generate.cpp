#include "burnish/generate/generate.h"

#include <algorithm>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"
#include "burnish/core/hash.h"
#include "burnish/ops/autograd.h"

namespace burnish::generate {
namespace {

/// The cache starts with room for this many new tokens a row, and doubles when they are used.
constexpr int64_t kFirstRoom = 128;

struct Sequence {
  int64_t row = 0;
  Tokens tokens;
  int64_t limit = 0;  // the most tokens, prompt included
  int64_t cached = 0;
  int64_t first_slot = 0;
};

void check_rows(const nn::DecoderSpec& spec, const std::vector<Tokens>& rows) {
  for (size_t row = 0; row < rows.size(); ++row) {
    require(!rows[row].empty(), "Prompt {} is empty. Give it at least one token.", row + 1);
    const auto [least, most] = std::ranges::minmax(rows[row]);
    require(
        least >= 0 && most < spec.vocab_size,
        "Prompt {} has the id {}, but the model's vocabulary has {} tokens. Use its own tokenizer.",
        row + 1, least < 0 ? least : most, spec.vocab_size);
    const int64_t length = std::ssize(rows[row]);
    require(length <= spec.learned_positions.value_or(length),
            "Prompt {} has {} tokens, but the model has only {} positions. Shorten it.", row + 1,
            length, spec.learned_positions.value_or(0));
  }
}

/// A cache with slots for `room` more passes of each sequence, holding what the old one held.
nn::KvCache regrow(const nn::Decoder& model, const nn::KvCache& old,
                   std::vector<Sequence>& sequences, int64_t room) {
  const auto slots_of = [room](const Sequence& s) {
    return std::min(std::ssize(s.tokens) + room, s.limit);
  };
  int64_t slots = 0;
  for (const Sequence& sequence : sequences) slots += slots_of(sequence);
  nn::KvCache cache = model.make_cache(slots);
  int64_t slot = 0;
  for (Sequence& sequence : sequences) {
    for (size_t layer = 0; layer < old.layers.size(); ++layer) {
      cache.layers[layer]
          .narrow(0, slot, sequence.cached)
          .copy_(old.layers[layer].narrow(0, sequence.first_slot, sequence.cached));
    }
    sequence.first_slot = slot;
    slot += slots_of(sequence);
  }
  return cache;
}

/// Runs the tokens that are not yet cached, and returns each sequence's next logits on the host.
Tensor advance(const nn::Decoder& model, const nn::KvCache& cache,
               std::vector<Sequence>& sequences) {
  data::Batch batch;
  std::vector<int64_t> slots;
  std::vector<int64_t> last_rows;
  for (Sequence& sequence : sequences) {
    batch.append(std::span(sequence.tokens).subspan(sequence.cached), sequence.cached,
                 sequence.first_slot);
    last_rows.push_back(batch.size() - 1);
    while (sequence.cached < std::ssize(sequence.tokens))
      slots.push_back(sequence.first_slot + sequence.cached++);
  }
  return model.logits(model.forward(batch, last_rows, {.cache = &cache, .cache_slots = slots}))
      .cpu();
}

}  // namespace

GenerateOptions GenerateOptions::from_json(const std::string& text) {
  const Fields fields = Fields::parse(text, "Options");
  GenerateOptions options;
  Sampling& sampling = options.sampling;
  options.max_new_tokens = fields.size("max_new_tokens", options.max_new_tokens);
  fields.update("stop_token_ids", options.stop_token_ids);
  options.seed = fields.get<int64_t>("seed", 0);
  fields.update("temperature", sampling.temperature);
  fields.update("top_k", sampling.top_k);
  fields.update("top_p", sampling.top_p);
  fields.update("min_p", sampling.min_p);
  sampling.repetition_penalty = fields.positive("repetition_penalty", 1);
  if (sampling.temperature < 0) fields.fail("temperature", "must not be negative");
  if (sampling.top_k < 0) fields.fail("top_k", "must not be negative");
  if (sampling.top_p < 0 || sampling.top_p > 1) fields.fail("top_p", "must be from 0 to 1");
  if (sampling.min_p < 0 || sampling.min_p > 1) fields.fail("min_p", "must be from 0 to 1");
  fields.refuse_unread();
  return options;
}

std::vector<Tokens> generate(const nn::Decoder& model, const std::vector<Tokens>& prompts,
                             const GenerateOptions& options, const OnToken& on_token) {
  const nn::DecoderSpec& spec = model.spec();
  check_rows(spec, prompts);
  const ops::NoGrad no_grad;
  std::vector<Sequence> active;
  for (const Tokens& prompt : prompts) {
    const int64_t wanted = std::ssize(prompt) + options.max_new_tokens;
    // The last token is never read, so it needs no position.
    const int64_t limit = std::min(wanted, spec.learned_positions.value_or(wanted) + 1);
    active.push_back({.row = std::ssize(active), .tokens = prompt, .limit = limit});
  }

  std::vector<Tokens> answers(prompts.size());
  nn::KvCache cache;
  for (int64_t step = 0, full_at = 0; !active.empty(); ++step) {
    if (step == full_at) {
      full_at = std::max(2 * step, kFirstRoom);
      cache = regrow(model, cache, active, full_at - step);
    }
    const Tensor logits = advance(model, cache, active);
    std::span<float> rest(logits.data_ptr<float>(), logits.numel());
    for (Sequence& sequence : active) {
      const double draw = Hash().add(options.seed).add(sequence.row).add(step).uniform();
      const int32_t token =
          sample(rest.first(spec.vocab_size), sequence.tokens, options.sampling, draw);
      rest = rest.subspan(spec.vocab_size);
      sequence.tokens.push_back(token);
      answers[sequence.row].push_back(token);
      const bool wanted = !on_token || on_token(sequence.row, token);
      if (!wanted || std::ranges::count(options.stop_token_ids, token) > 0) sequence.limit = 0;
    }
    std::erase_if(active, [](const Sequence& s) { return std::ssize(s.tokens) >= s.limit; });
  }
  return answers;
}

Tensor all_logits(const nn::Decoder& model, const std::vector<Tokens>& rows) {
  require(!rows.empty(), "There are no rows to score. Give at least one.");
  check_rows(model.spec(), rows);
  const ops::NoGrad no_grad;
  data::Batch batch;
  for (const Tokens& row : rows) batch.append(row);
  std::vector<int64_t> all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  return model.logits(model.forward(batch, all));
}

}  // namespace burnish::generate
