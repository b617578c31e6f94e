#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "burnish/data/batch.h"
#include "burnish/objectives/objective.h"
#include "burnish/ops/answers.h"
#include "burnish/ops/cross_entropy.h"

/// Passes over answers to prompts. Whatever the micro-batches and ranks, results come with one row
/// for each token of the answers, in the order of the exchanges.
namespace burnish::objectives {

using Exchanges = std::span<const data::Exchange>;

struct PassOptions {
  Execution execution;
  std::optional<uint64_t> noise_seed;  // turns dropout on
  double temperature = 1;
};

struct MicroBatch {
  data::Batch batch;
  std::vector<int64_t> places;  // of its targets, among all the answers' tokens
};

/// Whether one copy of the prompt gives each answer what a copy of its own would. A window's mask
/// would have to hide a key from the ends of several answers, a recurrent state would have to fork,
/// and a RoPE scaling may depend on the length.
bool can_share(const nn::DecoderSpec& model, const data::Exchange& exchange);

/// This rank's. Answers share their prompt where the model's windows and positions allow. With
/// `whole`, an exchange's answers stay in one micro-batch.
std::vector<MicroBatch> micro_batches(const nn::Decoder& model, Exchanges exchanges,
                                      const PassOptions& options, bool whole);
/// Takes micro-batches through the model. `head` is as in parallel::Passes.
void run_passes(const nn::Decoder& model, const std::vector<MicroBatch>& parts,
                const nn::ForwardOptions& options, bool trains,
                const std::function<Tensor(const MicroBatch&, const Tensor& hidden)>& head);

ops::Answers answers_of(Exchanges exchanges, at::Device device);
/// The counts of tokens, with a prompt counted once for each answer.
Outcome counts_of(Exchanges exchanges);

/// fp32 [tokens, kTokenScores]. Records no gradient.
Tensor score(const nn::Decoder& model, Exchanges exchanges, const PassOptions& options);

inline Tensor log_probs_in(const Tensor& scores) {
  return scores.select(1, ops::TokenScore::kLogProb);
}

/// The scores that a loss's slope in one token depends on.
enum class Reach : uint8_t { kNone, kAnswer, kExchange, kAll };

/// The loss of a whole update. Autograd differentiates it in `log_probs`.
using Loss = std::function<Tensor(const Tensor& log_probs, const Tensor& scores)>;

/// Adds a loss's gradient to the model's, and returns the scores. Only a loss that reaches all
/// costs a second forward pass.
Tensor descend(const nn::Decoder& model, Exchanges exchanges, const PassOptions& options,
               const Loss& loss, Reach reach);

}  // namespace burnish::objectives
