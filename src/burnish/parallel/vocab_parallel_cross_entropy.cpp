#include "burnish/parallel/vocab_parallel_cross_entropy.h"

#include <ATen/ops/stack.h>

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/gradient.h"

namespace burnish::parallel {
namespace {

using ops::TokenScore;

/// One tensor rank's classes. Ranks exchange a few numbers a row, and never logits.
class SplitVocabulary {
 public:
  SplitVocabulary(const nn::Decoder& model, const HeadOptions& options)
      : group_(model.mesh().tensor),
        head_(model.head()),
        classes_(model.spec().vocab_size),
        own_(group_.shard_range(classes_)),
        options_(options) {
    expect(options.loss.z_loss == 0, "cross_entropy: a split vocabulary takes no z-loss");
  }

  /// The gradient is this rank's share of a sum.
  [[nodiscard]] ops::CrossEntropyResult run(const Tensor& hidden, const Tensor& targets,
                                            const Tensor& weights) const {
    const auto wide = hidden.options().dtype(at::kFloat);
    const int64_t rows = hidden.size(0);
    ops::CrossEntropyResult result{ops::empty({rows, TokenScore::kTokenScores}, wide), {}};
    if (weights.defined()) result.grad = ops::empty(hidden.sizes(), hidden.options());
    // All ranks must cut the same chunks, however uneven their classes.
    const int64_t bytes = ops::logit_chunk_bytes(hidden.device());
    for (const ops::Chunk& part :
         ops::split_into_chunks(rows, classes_ / group_.size() + 2, bytes)) {
      const Tensor padded = ops::empty_logits(part.count, own_.size + 1, wide);
      const Tensor logits = padded.narrow(1, 0, own_.size);
      ops::gemm_into(logits, part(hidden), head_.value.t(), {.alpha = options_.logit_scale});
      const double cap = options_.loss.softcap;
      ops::softcap_logits(logits, cap);
      const Tensor places = part(targets) - own_.first;
      const Tensor elsewhere = places.lt(0).logical_or(places.ge(own_.size));
      const Tensor all = summaries(logits, places.masked_fill(elsewhere, 0), elsewhere);
      const Tensor scores = part(result.scores).copy_(combine(all));
      if (!weights.defined()) continue;
      const Tensor bend = cap != 0 ? ops::softcap_gradient(logits, cap) : Tensor();
      const Tensor grad = slopes(padded, all, places.masked_fill(elsewhere, own_.size),
                                 part(weights), scores, hidden.scalar_type());
      if (bend.defined()) grad.mul_(bend);
      ops::gemm_into(part(result.grad), grad, head_.value, {.alpha = options_.logit_scale});
      ops::add_product_to_grad(head_, grad.t(), part(hidden), options_.logit_scale);
    }
    return result;
  }

 private:
  enum Figure : uint8_t {
    kLogSum,
    kChosen,
    kTop,
    kCorrect,
    kEntropy,
    kLogitSum,
    kLogSquares,
    kFigures
  };

  /// [ranks, kFigures, rows]
  [[nodiscard]] Tensor summaries(const Tensor& logits, const Tensor& places,
                                 const Tensor& elsewhere) const {
    const Tensor scores = ops::cross_entropy_into({}, logits, places, {}).t();
    const Tensor chosen = logits.gather(1, places.unsqueeze(1)).squeeze(1);
    Tensor all = ops::empty({group_.size(), kFigures, logits.size(0)}, logits.options());
    all[group_.rank()].copy_(at::stack(
        {chosen - scores[TokenScore::kLogProb], chosen.masked_fill(elsewhere, 0), logits.amax(1),
         scores[TokenScore::kCorrect].masked_fill(elsewhere, 0), scores[TokenScore::kEntropy],
         scores[TokenScore::kMeanLogit] * own_.size, scores[TokenScore::kLogSquares]}));
    group_.all_gather(all);
    return all;
  }

  [[nodiscard]] Tensor combine(const Tensor& all) const {
    const auto of = [&](Figure figure) { return all.select(1, figure); };
    const Tensor log_sum = of(kLogSum).logsumexp(0);
    const Tensor log_shares = of(kLogSum) - log_sum;
    const Tensor log_prob = of(kChosen).sum(0) - log_sum;
    const Tensor mean = of(kLogitSum).sum(0) / classes_;
    const double smoothing = options_.loss.label_smoothing;
    Tensor loss = log_prob * (smoothing - 1) + (log_sum - mean) * smoothing;
    if (options_.loss.scale_by_probability) loss = loss * log_prob.exp();
    return at::stack({loss, log_prob, (log_shares.exp() * (of(kEntropy) - log_shares)).sum(0),
                      of(kCorrect).gather(0, of(kTop).argmax(0, true)).squeeze(0), mean,
                      (of(kLogSquares) + log_shares * 2).logsumexp(0)},
                     1);
  }

  /// One more class stands for all of the other ranks', and so the usual kernel finds the true
  /// softmax. The result takes the logits' memory.
  [[nodiscard]] Tensor slopes(const Tensor& padded, const Tensor& all, const Tensor& targets,
                              Tensor weights, const Tensor& scores, at::ScalarType type) const {
    const Tensor others = all.select(1, kLogSum).clone();
    others[group_.rank()].fill_(-INFINITY);
    padded.select(1, own_.size).copy_(others.logsumexp(0));
    if (options_.loss.scale_by_probability)
      weights = weights * scores.select(1, TokenScore::kLogProb).exp();
    const double smoothing = options_.loss.label_smoothing;
    const Tensor grad =
        ops::cross_entropy_in_place(padded, targets, weights, smoothing > 0 ? at::kFloat : type)
            .grad;
    if (smoothing > 0) {
      const Tensor moved = weights.unsqueeze(1) * smoothing;
      grad.scatter_add_(1, targets.unsqueeze(1), moved).sub_(moved / classes_);
    }
    return grad.narrow(1, 0, own_.size).to(type);
  }

  const comm::Group& group_;
  const ops::Weight& head_;
  int64_t classes_;
  comm::Range own_;
  const HeadOptions& options_;
};

}  // namespace

ops::CrossEntropyResult vocab_parallel_cross_entropy(const nn::Decoder& model,
                                                     const data::Batch& batch, const Tensor& hidden,
                                                     HeadOptions options) {
  const comm::Mesh& mesh = model.mesh();
  // The model's cap comes before a temperature.
  if (model.spec().final_logit_softcapping != 0)
    options.loss.softcap = model.spec().final_logit_softcapping * options.logit_scale;
  const ops::LmHead head = model.head_with_adapter(options.logit_scale);
  Tensor ids = ops::to_tensor(batch.targets.ids, model.device());
  const int64_t targets = ids.numel();
  if (options.weights_fn && mesh.context.is_single_rank() && mesh.tensor.is_single_rank() &&
      targets > 0)
    return ops::linear_cross_entropy_deferred(hidden, head, ids, options.weights_fn, 0,
                                              options.loss.softcap);

  Tensor own;  // this context rank's targets
  if (!mesh.context.is_single_rank()) {
    const nn::ContextSplit split(batch.size(), mesh);
    std::vector<int64_t> kept;
    for (int64_t target = 0; target < targets; ++target) {
      if (split.owns(batch.targets.hidden_indices[target])) kept.push_back(target);
    }
    own = ops::to_tensor(kept, model.device());
    ids = ids.index_select(0, own);
  }
  const auto pass = [&](Tensor weights) {
    const ops::NoGrad no_grad;
    if (own.defined() && weights.defined()) weights = weights.index_select(0, own);
    ops::CrossEntropyResult result =
        mesh.tensor.is_single_rank()
            ? ops::linear_cross_entropy(hidden, head, ids, weights, options.loss)
            : SplitVocabulary(model, options).run(hidden, ids, weights);
    if (!own.defined()) return result;
    result.scores = ops::zeros({targets, TokenScore::kTokenScores}, result.scores.options())
                        .index_copy_(0, own, result.scores);
    mesh.context.all_reduce(result.scores);
    return result;
  };
  return pass(options.weights_fn ? options.weights_fn(pass({}).scores) : options.weights);
}

}  // namespace burnish::parallel
