#include "burnish/weights/drift.h"

#include <ATen/ops/cat.h>

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/pool.h"
#include "burnish/generate/logits.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::weights {
namespace {

double squared_norm(const Tensor& values) { return values.square().sum().item<double>(); }

/// OutputDrift::change_lost, from each token's margin gain and the part of it that is lost.
double fraction_lost(const Tensor& gains, const Tensor& lost) {
  const auto gain = gains.sum().item<double>();
  if (gain <= 0) return 0;
  const double fraction = lost.sum().item<double>() / gain;
  return std::hypot(fraction, std::sqrt(squared_norm(lost - gains * fraction)) / gain);
}

}  // namespace

WeightDrift compare_weights(const models::StoredModel& trained, const models::StoredModel& exported,
                            const models::StoredModel* base) {
  WeightDrift drift;
  double weights = 0;
  double errors = 0;
  for (const auto& [name, tensor] : trained.weights()) {
    const store::StoredTensor& written = exported.weights().at(name);
    const store::StoredTensor& before = base != nullptr ? base->weights().at(name) : tensor;
    const bool may_differ = base != nullptr && (tensor.decode || tensor.file != before.file);
    tensor.read([&](int64_t first, const Tensor& stored) {
      const Tensor values = stored.to(at::kFloat);
      const Tensor saved = written.read_rows(first, values.size(0));
      weights += squared_norm(values);
      errors += squared_norm(values - saved);
      if (may_differ) drift.stats.add(before.read_rows(first, values.size(0)), values, saved);
    });
  }
  drift.relative_error = weights > 0 ? std::sqrt(errors / weights) : 0;
  return drift;
}

LogitsProbe::LogitsProbe(const models::StoredModel& trained,
                         std::vector<generate::Tokens> sequences, const models::LoadOptions& load,
                         const models::StoredModel* base)
    : sequences_(std::move(sequences)),
      load_(load),
      logits_(logits_of(trained)),
      base_logits_(base != nullptr ? logits_of(*base) : Tensors()) {}

Tensors LogitsProbe::logits_of(const models::StoredModel& model) const {
  std::unique_ptr<models::Model> loaded = model.load(load_, false);
  Tensors logits;
  for (const generate::Tokens& sequence : sequences_)
    logits.push_back(generate::all_logits(loaded->decoder(), {sequence}).cpu());
  loaded.reset();
  pool::trim();
  return logits;
}

OutputDrift LogitsProbe::compare(const Tensors& logits) const {
  constexpr int64_t kChunkTokens = 16;
  OutputDrift drift;
  double tokens = 0;
  Tensors gains;
  Tensors lost;
  for (size_t index = 0; index < sequences_.size(); ++index) {
    const Tensor next =
        ops::to_tensor(sequences_[index], at::kCPU).slice(0, 1).to(at::kLong).unsqueeze(1);
    for (int64_t first = 0; first < next.size(0); first += kChunkTokens) {
      const int64_t count = std::min(kChunkTokens, next.size(0) - first);
      const Tensor trained_logits = logits_[index].narrow(0, first, count);
      const Tensor other_logits = logits[index].narrow(0, first, count);
      const Tensor p = trained_logits.log_softmax(1, at::kDouble);
      const Tensor q = other_logits.log_softmax(1, at::kDouble);
      const Tensor probs = p.exp();
      const Tensor gap = p - q;
      drift.kl_divergence += (probs * gap).sum().item<double>();
      drift.top1_agreement +=
          trained_logits.argmax(1).eq(other_logits.argmax(1)).sum().item<double>();
      drift.max_logit_difference = std::max(
          drift.max_logit_difference, (trained_logits - other_logits).abs().max().item<double>());
      drift.perplexity -= q.gather(1, next.narrow(0, first, count)).sum().item<double>();
      tokens += static_cast<double>(count);
      if (base_logits_.empty()) continue;
      const Tensor b = base_logits_[index].narrow(0, first, count).log_softmax(1, at::kDouble);
      const Tensor shift = probs - b.exp();
      gains.push_back((shift * (p - b)).sum(1));
      lost.push_back((shift * gap).sum(1));
    }
  }
  expect(tokens > 0, "LogitsProbe: no sequence has two tokens");
  return {std::max(drift.kl_divergence / tokens, 0.0), drift.top1_agreement / tokens,
          drift.max_logit_difference, std::exp(drift.perplexity / tokens),
          gains.empty() ? 0 : fraction_lost(at::cat(gains), at::cat(lost))};
}

}  // namespace burnish::weights
