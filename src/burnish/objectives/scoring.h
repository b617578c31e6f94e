#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "burnish/data/batch.h"
#include "burnish/objectives/objective.h"
#include "burnish/ops/loss/completions.h"
#include "burnish/ops/loss/cross_entropy.h"

/// Passes over answers to prompts. Whatever the micro-batches and ranks, results come with one row
/// for each token of the answers, in the order of the exchanges.
namespace burnish::objectives {

using CompletionGroups = std::span<const data::CompletionGroup>;

struct ScoringOptions {
  ExecutionOptions execution;
  std::optional<uint64_t> dropout_seed;  // turns dropout on
  double temperature = 1;
};

struct MicroBatch {
  data::Batch batch;
  std::vector<int64_t> target_indices;  // of its targets, among all the answers' tokens
};

/// Whether one copy of the prompt gives each answer what a copy of its own would. A window's mask
/// would have to hide a key from the ends of several answers, a recurrent state would have to fork,
/// and a RoPE scaling may depend on the length.
bool can_share_prompt(const nn::DecoderSpec& model, const data::CompletionGroup& exchange);

/// This rank's. Answers share their prompt where the model's windows and positions allow. With
/// `whole`, an exchange's answers stay in one micro-batch.
std::vector<MicroBatch> make_micro_batches(const nn::Decoder& model, CompletionGroups exchanges,
                                           const ScoringOptions& options, bool whole);
/// Takes micro-batches through the model. `head` is as in parallel::Passes.
void run_micro_batches(const nn::Decoder& model, const std::vector<MicroBatch>& parts,
                       const nn::ForwardOptions& options, bool trains,
                       const std::function<Tensor(const MicroBatch&, const Tensor& hidden)>& head);

ops::Completions completion_segments(CompletionGroups exchanges, at::Device device);
/// The counts of tokens, with a prompt counted once for each answer.
StepResult token_counts(CompletionGroups exchanges);

/// fp32 [tokens, kTokenScores]. Records no gradient.
Tensor score(const nn::Decoder& model, CompletionGroups exchanges, const ScoringOptions& options);

inline Tensor log_probs_in(const Tensor& scores) {
  return scores.select(1, ops::TokenScore::kLogProb);
}

/// The scores that a loss's slope in one token depends on.
enum class LossScope : uint8_t { kNone, kCompletion, kGroup, kBatch };

/// The loss of a whole update. Autograd differentiates it in `log_probs`.
using LossFn = std::function<Tensor(const Tensor& log_probs, const Tensor& scores)>;

/// Adds a loss's gradient to the model's, and returns the scores. Only a loss that reaches all
/// costs a second forward pass.
Tensor loss_forward_backward(const nn::Decoder& model, CompletionGroups exchanges,
                             const ScoringOptions& options, const LossFn& loss, LossScope reach);

}  // namespace burnish::objectives
