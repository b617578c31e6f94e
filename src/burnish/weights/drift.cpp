#include "burnish/weights/drift.h"

#include <ATen/ops/cat.h>

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/pool.h"
#include "burnish/generate/logits.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::weights {
namespace {

double squared_length(const Tensor& values) { return values.square().sum().item<double>(); }

/// From each token's gain in margin and the part of it that is missed.
double share_missed(const Tensor& gains, const Tensor& missed) {
  const auto gain = gains.sum().item<double>();
  if (gain <= 0) return 0;
  const double share = missed.sum().item<double>() / gain;
  return std::hypot(share, std::sqrt(squared_length(missed - gains * share)) / gain);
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
      const Tensor rows = stored.to(at::kFloat);
      const Tensor saved = written.read_rows(first, rows.size(0));
      weights += squared_length(rows);
      errors += squared_length(rows - saved);
      if (may_differ) drift.stats.add(before.read_rows(first, rows.size(0)), rows, saved);
    });
  }
  drift.relative_error = weights > 0 ? std::sqrt(errors / weights) : 0;
  return drift;
}

LogitsProbe::LogitsProbe(const models::StoredModel& trained, std::vector<generate::Tokens> rows,
                         const models::LoadOptions& load, const models::StoredModel* base)
    : sequences_(std::move(rows)),
      load_(load),
      logits_(logits_of(trained)),
      base_logits_(base != nullptr ? logits_of(*base) : Tensors()) {}

Tensors LogitsProbe::logits_of(const models::StoredModel& model) const {
  std::unique_ptr<models::Model> loaded = model.load(load_, false);
  Tensors logits;
  for (const generate::Tokens& row : sequences_)
    logits.push_back(generate::all_logits(loaded->decoder(), {row}).cpu());
  loaded.reset();
  pool::trim();
  return logits;
}

OutputDrift LogitsProbe::compare(const Tensors& logits) const {
  constexpr int64_t kAtOnce = 16;
  OutputDrift drift;
  double tokens = 0;
  Tensors gains;
  Tensors missed;
  for (size_t row = 0; row < sequences_.size(); ++row) {
    const Tensor next =
        ops::to_tensor(sequences_[row], at::kCPU).slice(0, 1).to(at::kLong).unsqueeze(1);
    for (int64_t first = 0; first < next.size(0); first += kAtOnce) {
      const int64_t count = std::min(kAtOnce, next.size(0) - first);
      const Tensor ours = logits_[row].narrow(0, first, count);
      const Tensor theirs = logits[row].narrow(0, first, count);
      const Tensor p = ours.log_softmax(1, at::kDouble);
      const Tensor q = theirs.log_softmax(1, at::kDouble);
      const Tensor chances = p.exp();
      const Tensor gap = p - q;
      drift.kl_divergence += (chances * gap).sum().item<double>();
      drift.top1_agreement += ours.argmax(1).eq(theirs.argmax(1)).sum().item<double>();
      drift.max_logit_difference =
          std::max(drift.max_logit_difference, (ours - theirs).abs().max().item<double>());
      drift.perplexity -= q.gather(1, next.narrow(0, first, count)).sum().item<double>();
      tokens += static_cast<double>(count);
      if (base_logits_.empty()) continue;
      const Tensor b = base_logits_[row].narrow(0, first, count).log_softmax(1, at::kDouble);
      const Tensor shift = chances - b.exp();
      gains.push_back((shift * (p - b)).sum(1));
      missed.push_back((shift * gap).sum(1));
    }
  }
  expect(tokens > 0, "Probe: no row has two tokens");
  return {std::max(drift.kl_divergence / tokens, 0.0), drift.top1_agreement / tokens,
          drift.max_logit_difference, std::exp(drift.perplexity / tokens),
          gains.empty() ? 0 : share_missed(at::cat(gains), at::cat(missed))};
}

}  // namespace burnish::weights
