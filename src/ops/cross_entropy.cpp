#include "burnish/ops/cross_entropy.h"

#include <ATen/ops/stack.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/gemm.h"

namespace burnish::ops {
namespace {

/// Scores the logits that `project` makes from `input`, and lets autograd find the gradient.
CrossEntropy score_plain(const Tensor& input, const std::function<Tensor(const Tensor&)>& project,
                         const Tensor& targets, const Tensor& weights,
                         const CrossEntropyOptions& options) {
  const c10::AutoGradMode grad_mode(weights.defined());
  const Tensor source = input.detach().requires_grad_(weights.defined());
  const Tensor logits = project(source);
  const Tensor log_probs = logits.log_softmax(1);
  const Tensor log_prob = log_probs.gather(1, targets.unsqueeze(1)).squeeze(1);
  Tensor loss = log_prob * (options.label_smoothing - 1);
  if (options.label_smoothing > 0) loss = loss - log_probs.mean(1) * options.label_smoothing;
  if (options.scale_by_probability) loss = loss * log_prob.detach().exp();
  backward({loss}, {weights});

  const NoGrad no_grad;
  const Tensor entropy = -(log_probs.exp() * log_probs.clamp_min(-1e4)).sum(1);
  const Tensor correct = logits.argmax(1).eq(targets).to(at::kFloat);
  return {at::stack({loss, log_prob, entropy, correct}, 1), source.grad()};
}

}  // namespace

CrossEntropy cross_entropy_plain(const Tensor& logits, const Tensor& targets, const Tensor& weights,
                                 at::ScalarType grad_type, const CrossEntropyOptions& options) {
  CrossEntropy result = score_plain(
      logits.to(at::kFloat), [](const Tensor& x) { return x; }, targets, weights, options);
  if (weights.defined()) result.grad = result.grad.to(grad_type);
  return result;
}

CrossEntropy linear_cross_entropy_plain(const Tensor& hidden, const Weight& head,
                                        const Tensor& targets, const Tensor& weights,
                                        const CrossEntropyOptions& options) {
  const auto project = [&](const Tensor& x) {
    return x.to(at::kFloat).mm(leaf({head.value.to(at::kFloat), head.grad}).t());
  };
  return score_plain(hidden, project, targets, weights, options);
}

CrossEntropy cross_entropy_in_place(const Tensor& logits, const Tensor& targets,
                                    const Tensor& weights, at::ScalarType grad_type,
                                    const CrossEntropyOptions& options) {
  expect_shape("cross_entropy: logits", logits, {targets.numel(), -1});
  expect_shape("cross_entropy: weights", weights, {targets.numel()});
  const auto* kernels = kernels_for(logits);
  if (kernels == nullptr) return cross_entropy_plain(logits, targets, weights, grad_type, options);

  const int64_t rows = logits.size(0);
  const int64_t classes = logits.size(1);
  const int64_t* ids = data<int64_t>(targets);
  expect(std::all_of(ids, ids + rows, [&](int64_t id) { return id >= 0 && id < classes; }),
         "cross_entropy: a target lies outside the {} classes", classes);
  CrossEntropy result{empty({rows, TokenScore::kTokenScores}, logits.options().dtype(at::kFloat)),
                      {}};
  if (weights.defined()) result.grad = logits.view(grad_type).narrow(1, 0, classes);
  kernels->cross_entropy({.rows = rows,
                          .classes = classes,
                          .logits = matrix(logits),
                          .targets = ids,
                          .weights = data<float>(weights),
                          .label_smoothing = static_cast<float>(options.label_smoothing),
                          .scale_by_probability = options.scale_by_probability,
                          .scores = data<float>(result.scores),
                          .grad = matrix(result.grad)});
  return result;
}

CrossEntropy linear_cross_entropy(const Tensor& hidden, const Weight& head, const Tensor& targets,
                                  const Tensor& weights, const CrossEntropyOptions& options,
                                  int64_t chunk_bytes) {
  expect_shape("linear_cross_entropy: hidden", hidden, {targets.numel(), head.value.size(1)});
  const NoGrad no_grad;
  const int64_t rows = hidden.size(0);
  const int64_t classes = head.value.size(0);
  // An odd number of cache lines a row, or a vocabulary such as 49,152 would put every row's share
  // of a tile in the same cache set.
  const int64_t stride = ((classes + 15) / 16 | 1) * 16;
  const int64_t most_rows = std::max<int64_t>(chunk_bytes / (4 * stride), 1);
  const int64_t chunks = (rows + most_rows - 1) / most_rows;
  const auto wide = hidden.options().dtype(at::kFloat);
  CrossEntropy result{empty({rows, TokenScore::kTokenScores}, wide), {}};
  if (weights.defined()) result.grad = empty(hidden.sizes(), hidden.options());

  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t begin = rows * chunk / chunks;
    const int64_t count = rows * (chunk + 1) / chunks - begin;
    const auto part = [&](const Tensor& x) { return x.defined() ? x.narrow(0, begin, count) : x; };
    const Tensor logits = empty({count, stride}, wide).narrow(1, 0, classes);
    gemm_into(logits, part(hidden), head.value.t());
    const CrossEntropy scored =
        cross_entropy_in_place(logits, part(targets), part(weights), hidden.scalar_type(), options);
    part(result.scores).copy_(scored.scores);
    if (!weights.defined()) continue;
    gemm_into(part(result.grad), scored.grad, head.value);
    if (head.trains()) gemm_into(head.grad, scored.grad.t(), part(hidden), {.accumulate = true});
  }
  return result;
}

}  // namespace burnish::ops
