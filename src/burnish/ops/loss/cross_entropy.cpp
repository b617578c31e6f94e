#include "burnish/ops/loss/cross_entropy.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

Tensor capped(const Tensor& logits, double limit) {
  return limit == 0 ? logits : (logits / limit).tanh() * limit;
}

/// [rows, 1]: the targets, with any that is no class replaced by one.
Tensor target_columns(const Tensor& targets, int64_t classes) {
  return targets.clamp(0, classes - 1).unsqueeze(1);
}

/// Fills the rows of ignored targets with zeros, and those of stray ones with NaN.
Tensor fill_unscored(const Tensor& rows, const Tensor& targets, int64_t classes,
                     int64_t ignore_index) {
  const Tensor column = targets.unsqueeze(1);
  return rows.masked_fill(column.ne(target_columns(targets, classes)), NAN)
      .masked_fill(column.eq(ignore_index), 0);
}

/// The definition, from fp32 logits. Autograd can differentiate its loss.
Tensor scores_plain(const Tensor& raw, const Tensor& targets, const CrossEntropyOptions& options) {
  const Tensor logits = capped(raw, options.softcap);
  const Tensor log_probs = logits.log_softmax(1);
  const Tensor log_prob = log_probs.gather(1, target_columns(targets, raw.size(1))).squeeze(1);
  Tensor loss = log_prob * (options.label_smoothing - 1);
  if (options.label_smoothing > 0) loss = loss - log_probs.mean(1) * options.label_smoothing;
  if (options.z_loss != 0) loss = loss + logits.logsumexp(1).square() * options.z_loss;
  if (options.scale_by_probability) loss = loss * log_prob.detach().exp();
  const Tensor fixed = log_probs.detach();
  const Tensor entropy = -(fixed.exp() * fixed.clamp_min(-1e4)).sum(1);
  const Tensor correct = raw.argmax(1).eq(targets).to(at::kFloat);
  return fill_unscored(
      at::stack(
          {loss, log_prob, entropy, correct, logits.detach().mean(1), (fixed * 2).logsumexp(1)}, 1),
      targets, raw.size(1), options.ignore_index);
}

}  // namespace

void softcap_logits(const Tensor& logits, double limit) {
  if (limit != 0) logits.div_(limit).tanh_().mul_(limit);
}

Tensor softcap_gradient(const Tensor& capped, double limit) {
  return (capped / limit).square_().neg_().add_(1);
}

CrossEntropyResult cross_entropy_reference(const Tensor& logits, const Tensor& targets,
                                           const Tensor& weights,
                                           const CrossEntropyOptions& options) {
  // The gradient is written out, since this also runs where autograd is switched off.
  const NoGrad no_grad;
  const int64_t classes = logits.size(1);
  const Tensor wide = logits.to(at::kFloat);
  const Tensor scores = scores_plain(wide, targets, options);
  if (!weights.defined()) return {scores, {}};
  const Tensor x = capped(wide, options.softcap);
  const Tensor grad = x.softmax(1);
  if (options.z_loss != 0) grad.mul_(x.logsumexp(1, true) * (2 * options.z_loss) + 1);
  const Tensor column = target_columns(targets, classes);
  grad.scatter_(1, column, grad.gather(1, column) - (1 - options.label_smoothing));
  grad.sub_(options.label_smoothing / static_cast<double>(classes)).mul_(weights.unsqueeze(1));
  if (options.scale_by_probability) grad.mul_(scores.narrow(1, TokenScore::kLogProb, 1).exp());
  if (options.softcap != 0) grad.mul_(softcap_gradient(x, options.softcap));
  return {scores, fill_unscored(grad, targets, classes, options.ignore_index)};
}

CrossEntropyResult linear_cross_entropy_reference(const Tensor& hidden, const LmHead& head,
                                                  const Tensor& targets, const Tensor& weights,
                                                  const CrossEntropyOptions& options) {
  const c10::AutoGradMode grad_mode(weights.defined());
  const Tensor source = hidden.detach().requires_grad_(weights.defined());
  const auto wide = [](const Weight& matrix) {
    return leaf({matrix.value.to(at::kFloat), matrix.grad, matrix.rounding});
  };
  const Tensor table = head.extra.value.defined()
                           ? at::cat({wide(head.weight), wide(head.extra)}, 1)
                           : wide(head.weight);
  Tensor logits = source.to(at::kFloat).mm(table.t());
  if (head.bias.value.defined()) logits = logits + leaf(head.bias);
  const Tensor scores = scores_plain(logits * head.scale, targets, options);
  backward({scores.select(1, TokenScore::kLoss)}, {weights});
  return {scores.detach(), source.grad()};
}

void check_targets(const Tensor& targets, int64_t classes, int64_t ignore_index) {
  for (const int64_t id : std::span(data<int64_t>(targets), targets.numel())) {
    expect((id >= 0 && id < classes) || id == ignore_index,
           "cross_entropy: the target {} is neither one of the {} classes nor ignore_index, {}", id,
           classes, ignore_index);
  }
}

Tensor cross_entropy_into(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                          const Tensor& weights, const CrossEntropyOptions& options) {
  expect_shape("cross_entropy: logits", logits, {targets.numel(), -1});
  expect_shape("cross_entropy: weights", weights, {targets.numel()});
  expect_shape("cross_entropy: grad", grad, logits.sizes());
  expect(grad.defined() == weights.defined(), "cross_entropy: a gradient needs weights");
  if (targets.is_cpu()) check_targets(targets, logits.size(1), options.ignore_index);
  if (!has_fused_kernel(Op::kCrossEntropy, grad.defined() ? grad : logits)) {
    const CrossEntropyResult result = cross_entropy_reference(logits, targets, weights, options);
    if (grad.defined()) grad.copy_(result.grad);
    return result.scores;
  }
  Tensor scores =
      empty({logits.size(0), TokenScore::kTokenScores}, logits.options().dtype(at::kFloat));
  KernelGuard(logits)->cross_entropy(
      {.rows = logits.size(0),
       .vocab_size = logits.size(1),
       .logits = matrix(logits),
       .targets = data<int64_t>(targets),
       .weights = data<float>(weights),
       .label_smoothing = static_cast<float>(options.label_smoothing),
       .scale_by_probability = options.scale_by_probability,
       .z_loss = static_cast<float>(options.z_loss),
       .softcap = static_cast<float>(options.softcap),
       .ignore_index = options.ignore_index,
       .scores = data<float>(scores),
       .grad = matrix(grad)});
  return scores;
}

CrossEntropyResult cross_entropy_in_place(const Tensor& logits, const Tensor& targets,
                                          const Tensor& weights, at::ScalarType grad_type,
                                          const CrossEntropyOptions& options) {
  expect_shape("cross_entropy: logits", logits, {-1, -1});
  const Tensor grad = weights.defined() ? gradient_buffer_for(logits, grad_type) : Tensor();
  return {cross_entropy_into(grad, logits, targets, weights, options), grad};
}

CrossEntropyResult linear_cross_entropy(const Tensor& hidden, const LmHead& head,
                                        const Tensor& targets, const Tensor& weights,
                                        const CrossEntropyOptions& options, int64_t chunk_bytes) {
  const Tensor& table = head.weight.value;
  expect_shape("linear_cross_entropy: hidden", hidden, {targets.numel(), head.hidden_size()});
  const NoGrad no_grad;
  const int64_t rows = hidden.size(0);
  const int64_t classes = table.size(0);
  if (chunk_bytes == 0) chunk_bytes = logit_chunk_bytes(hidden.device());
  const auto wide = hidden.options().dtype(at::kFloat);
  const Tensor bias_sums = head.bias.requires_grad() ? zeros({classes}, wide) : Tensor();
  CrossEntropyResult result{empty({rows, TokenScore::kTokenScores}, wide), {}};
  if (weights.defined()) result.grad = empty(hidden.sizes(), hidden.options());

  for (const Chunk& part : split_into_chunks(rows, classes, chunk_bytes)) {
    const Tensor logits = empty_logits(part.count, classes, wide);
    head.logits_into(logits, part(hidden));
    const CrossEntropyResult scored =
        cross_entropy_in_place(logits, part(targets), part(weights), hidden.scalar_type(), options);
    part(result.scores).copy_(scored.scores);
    if (!weights.defined()) continue;
    head.backward_input(part(result.grad), scored.grad, head.scale);
    head.backward_weight(scored.grad, part(hidden), head.scale);
    if (head.bias.requires_grad()) add_column_sums(bias_sums, scored.grad);
  }
  if (head.bias.requires_grad()) head.bias.grad.add_(bias_sums, head.scale);
  return result;
}

CrossEntropyResult linear_cross_entropy_deferred(
    const Tensor& hidden, const LmHead& head, const Tensor& targets,
    const std::function<Tensor(const Tensor& scores)>& weigh, int64_t chunk_bytes, double softcap) {
  const CrossEntropyOptions options{.softcap = softcap};
  const NoGrad no_grad;
  const Tensor& table = head.weight.value;
  const int64_t rows = hidden.size(0);
  const int64_t classes = table.size(0);
  if (chunk_bytes == 0) chunk_bytes = logit_chunk_bytes(hidden.device());
  if (head.bias.value.defined() || rows * classes * hidden.element_size() > 2 * chunk_bytes) {
    const Tensor scores =
        linear_cross_entropy(hidden, head, targets, {}, options, chunk_bytes).scores;
    return linear_cross_entropy(hidden, head, targets, weigh(scores), options, chunk_bytes);
  }
  const auto wide = hidden.options().dtype(at::kFloat);
  const Tensor slopes = empty_logits(rows, classes, hidden.options());
  const Tensor scores = empty({rows, TokenScore::kTokenScores}, wide);
  const Tensor ones = empty({rows}, wide).fill_(1);
  for (const Chunk& part : split_into_chunks(rows, classes, chunk_bytes / 2)) {
    const Tensor logits = empty_logits(part.count, classes, wide);
    head.logits_into(logits, part(hidden));
    part(scores).copy_(
        cross_entropy_into(part(slopes), logits, part(targets), part(ones), options));
  }
  // A row's weight can go on either side of each product.
  const Tensor weights = weigh(scores).unsqueeze(1) * head.scale;
  const Tensor grad = empty(hidden.sizes(), wide);
  head.backward_input(grad, slopes, 1);
  head.backward_weight(slopes, (hidden * weights).to(hidden.dtype()), 1);
  return {scores, grad.mul_(weights).to(hidden.dtype())};
}

}  // namespace burnish::ops
