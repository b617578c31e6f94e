#include "burnish/objectives/scoring.h"

#include <algorithm>

#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/parallel/load_balancing.h"
#include "burnish/parallel/pipeline_schedule.h"
#include "burnish/parallel/vocab_parallel_cross_entropy.h"

namespace burnish::objectives {
namespace {

/// Successive answers that go into one micro-batch, as one copy of the prompt or several.
struct Piece {
  std::vector<data::CompletionGroup> copies;
  int64_t first_place = 0;
};

void cut_into_pieces(const data::CompletionGroup& exchange, bool shared, int64_t budget,
                     int64_t& place, std::vector<Piece>& pieces, std::vector<int64_t>& sizes) {
  const int64_t prompt = std::ssize(exchange.prompt);
  // Another copy of a long prompt would cost more than it spares.
  budget = std::max(budget, 2 * prompt);
  // Pieces of one size need less memory than full ones and a remainder.
  const int64_t count =
      std::max<int64_t>((exchange.targets() + budget - prompt - 1) / (budget - prompt), 1);
  const int64_t even =
      count > 1 ? prompt + (exchange.targets() - std::ssize(exchange.completions)) / count : budget;
  bool open = false;
  for (int64_t index = 0; index < std::ssize(exchange.completions); ++index) {
    const data::TokenSpan answer = exchange.completions[index];
    if (answer.empty()) continue;
    const int64_t length = std::ssize(answer) - 1;
    open = open && sizes.back() < even && sizes.back() + length + (shared ? 0 : prompt) <= budget;
    if (!open) {
      pieces.push_back({.first_place = place});
      sizes.push_back(0);
    }
    if (!open || !shared) {
      pieces.back().copies.push_back({exchange.prompt,
                                      {},
                                      exchange.index,
                                      exchange.first_completion + index,
                                      exchange.images});
      sizes.back() += prompt;
    }
    pieces.back().copies.back().completions.push_back(answer);
    sizes.back() += length;
    place += std::ssize(answer);
    open = true;
  }
}

Tensor blank_scores(CompletionGroups exchanges, at::Device device) {
  // What stands for scores that are yet to come must only be a possible one.
  return ops::empty({token_counts(exchanges).targets, ops::TokenScore::kTokenScores},
                    at::TensorOptions(device).dtype(at::kFloat))
      .fill_(-1);
}

/// Each token's weight in a sum of cross-entropies that has the loss's gradient.
Tensor weights_for(const LossFn& loss, const Tensor& scores, double scale) {
  const Tensor slope = ops::zeros({scores.size(0)}, scores.options());
  const c10::AutoGradMode with_grad(true);
  const Tensor value = loss(ops::leaf({log_probs_in(scores).clone(), slope}), scores);
  ops::backward({value}, {value.new_ones({})});
  return slope.mul_(-scale);
}

/// Each rank's scores, and zeros elsewhere, from which `Mesh::total` makes all.
Tensor no_scores(CompletionGroups exchanges, const nn::Decoder& model) {
  return blank_scores(exchanges, model.device()).zero_();
}

}  // namespace

bool can_share_prompt(const nn::DecoderSpec& model, const data::CompletionGroup& exchange) {
  const int64_t longest = model.prefix_length + exchange.longest();
  const auto bites = [&](const nn::LayerSpec& layer) {
    const int64_t window = layer.attention.window.size;
    return layer.attention.is_recurrent() ||
           (window > 0 && window < longest && !layer.attention.compressed);
  };
  const auto varies = [&](const nn::Rotary& rotary) {
    return std::ranges::any_of(exchange.completions, [&](data::TokenSpan answer) {
      return rotary.frequencies(model.prefix_length + std::ssize(exchange.prompt) +
                                std::ssize(answer)) != rotary.frequencies(longest);
    });
  };
  return std::ranges::none_of(model.layers, bites) && std::ranges::none_of(model.rotaries, varies);
}

std::vector<MicroBatch> make_micro_batches(const nn::Decoder& model, CompletionGroups exchanges,
                                           const ScoringOptions& options, bool whole) {
  const int64_t budget = options.execution.micro_batch_tokens;
  std::vector<Piece> pieces;
  std::vector<int64_t> sizes;
  int64_t place = 0;
  for (const data::CompletionGroup& exchange : exchanges) {
    cut_into_pieces(exchange, can_share_prompt(model.spec(), exchange),
                    whole ? exchange.tokens() : budget, place, pieces, sizes);
  }
  std::vector<parallel::WorkItem> items;
  items.reserve(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i)
    items.push_back({sizes[i], token_counts(pieces[i].copies).targets, pieces[i].copies[0].images});
  std::vector<MicroBatch> all;
  for (const auto& members : parallel::assign_micro_batches(model, items, budget)) {
    MicroBatch& next = all.emplace_back();
    for (const int64_t member : members) {
      for (const data::CompletionGroup& copy : pieces[member].copies)
        next.batch.append(copy, options.dropout_seed);
      for (place = pieces[member].first_place;
           next.target_indices.size() < next.batch.targets.ids.size();) {
        next.target_indices.push_back(place++);
      }
    }
  }
  return all;
}

void run_micro_batches(const nn::Decoder& model, const std::vector<MicroBatch>& parts,
                       const nn::ForwardOptions& options, bool trains,
                       const std::function<Tensor(const MicroBatch&, const Tensor& hidden)>& head) {
  parallel::run_schedule(model,
                         {std::ssize(parts), [&](int64_t index) { return parts[index].batch; },
                          [&](int64_t index, const data::Batch& /*batch*/, const Tensor& hidden) {
                            return head(parts[index], hidden);
                          },
                          options, trains});
}

ops::Completions completion_segments(CompletionGroups exchanges, at::Device device) {
  std::vector<int64_t> lengths;
  for (const data::CompletionGroup& exchange : exchanges) {
    for (const data::TokenSpan answer : exchange.completions) lengths.push_back(std::ssize(answer));
  }
  return ops::Completions::from_lengths(lengths, device);
}

StepResult token_counts(CompletionGroups exchanges) {
  StepResult counts;
  for (const data::CompletionGroup& exchange : exchanges) {
    counts.tokens += exchange.tokens();
    counts.targets += exchange.targets();
  }
  return counts;
}

Tensor score(const nn::Decoder& model, CompletionGroups exchanges, const ScoringOptions& options) {
  const Tensor scores = no_scores(exchanges, model);
  const auto head = [&](const MicroBatch& part, const Tensor& hidden) {
    scores.index_copy_(
        0, ops::to_tensor(part.target_indices, model.device()),
        parallel::vocab_parallel_cross_entropy(model, part.batch, hidden, {1 / options.temperature})
            .scores);
    return Tensor();
  };
  run_micro_batches(model, make_micro_batches(model, exchanges, options, false),
                    {.fp8 = options.execution.fp8}, false, head);
  return model.mesh().sum_over_reporting_ranks(scores);
}

Tensor loss_forward_backward(const nn::Decoder& model, CompletionGroups exchanges,
                             const ScoringOptions& options, const LossFn& loss, LossScope reach) {
  const auto all = make_micro_batches(model, exchanges, options, reach == LossScope::kGroup);
  const bool scores_first =
      reach == LossScope::kBatch && (all.size() > 1 || !model.mesh().is_single_process());
  const Tensor scores =
      scores_first ? score(model, exchanges, options) : blank_scores(exchanges, model.device());
  const Tensor own = model.mesh().is_single_process() ? scores : no_scores(exchanges, model);
  const double scale = options.execution.loss_scale;
  const Tensor known =
      scores_first || reach == LossScope::kNone ? weights_for(loss, scores, scale) : Tensor();
  const auto head = [&](const MicroBatch& part, const Tensor& hidden) {
    const Tensor places = ops::to_tensor(part.target_indices, model.device());
    parallel::HeadOptions how{1 / options.temperature};
    if (known.defined()) {
      how.weights = known.index_select(0, places);
    } else {
      // The loss is always taken over the whole update. Scores beyond the reach change no slope
      // here.
      how.weights_fn = [&](const Tensor& found) {
        return weights_for(loss, scores.index_copy(0, places, found), scale)
            .index_select(0, places);
      };
    }
    const ops::CrossEntropyResult result =
        parallel::vocab_parallel_cross_entropy(model, part.batch, hidden, how);
    own.index_copy_(0, places, result.scores);
    return result.grad;
  };
  run_micro_batches(model, all, options.execution.forward_options(), true, head);
  return model.mesh().sum_over_reporting_ranks(own);
}

}  // namespace burnish::objectives
