#include "burnish/weights/drift.h"

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/pool.h"
#include "burnish/generate/scores.h"
#include "burnish/ops/device.h"

namespace burnish::weights {
namespace {

double squared_length(const Tensor& values) { return values.square().sum().item<double>(); }

}  // namespace

WeightDrift compare_weights(const models::StoredModel& trained,
                            const models::StoredModel& exported) {
  const models::StoredModel base = trained.without_adapter();
  double weights = 0;
  double errors = 0;
  double changes = 0;
  double errors_in_changed = 0;
  for (const auto& [name, tensor] : trained.weights()) {
    const store::StoredTensor& written = exported.weights().at(name);
    const store::StoredTensor& before = base.weights().at(name);
    double error = 0;
    double change = 0;
    const bool may_differ = trained.has_adapter() && (tensor.decode || tensor.file != before.file);
    tensor.read([&](int64_t first, const Tensor& stored) {
      const Tensor rows = stored.to(at::kFloat);
      weights += squared_length(rows);
      error += squared_length(rows - written.read_rows(first, rows.size(0)));
      if (may_differ) change += squared_length(rows - before.read_rows(first, rows.size(0)));
    });
    errors += error;
    changes += change;
    if (change > 0) errors_in_changed += error;
  }
  WeightDrift drift{weights > 0 ? std::sqrt(errors / weights) : 0};
  // Rounding that the model was trained with is no loss.
  if (changes > 0 && !trained.rounding().active())
    drift.change_lost = std::min(errors_in_changed / changes, 1.0);
  return drift;
}

Probe::Probe(const models::StoredModel& trained, std::vector<generate::Tokens> rows,
             const models::LoadOptions& load)
    : rows_(std::move(rows)), load_(load), logits_(logits_of(trained)) {}

Tensors Probe::logits_of(const models::StoredModel& model) const {
  std::unique_ptr<models::Model> loaded = model.load(load_, false);
  Tensors logits;
  for (const generate::Tokens& row : rows_)
    logits.push_back(generate::all_logits(loaded->decoder(), {row}).cpu());
  loaded.reset();
  pool::trim();
  return logits;
}

OutputDrift Probe::compare(const Tensors& logits) const {
  constexpr int64_t kAtOnce = 16;
  OutputDrift drift;
  double tokens = 0;
  for (size_t row = 0; row < rows_.size(); ++row) {
    const Tensor next = ops::to_tensor(rows_[row], at::kCPU).slice(0, 1).to(at::kLong).unsqueeze(1);
    for (int64_t first = 0; first < next.size(0); first += kAtOnce) {
      const int64_t count = std::min(kAtOnce, next.size(0) - first);
      const Tensor ours = logits_[row].narrow(0, first, count);
      const Tensor theirs = logits[row].narrow(0, first, count);
      const Tensor p = ours.log_softmax(1, at::kDouble);
      const Tensor q = theirs.log_softmax(1, at::kDouble);
      drift.divergence += (p.exp() * (p - q)).sum().item<double>();
      drift.same_best += ours.argmax(1).eq(theirs.argmax(1)).sum().item<double>();
      drift.largest_logit_gap =
          std::max(drift.largest_logit_gap, (ours - theirs).abs().max().item<double>());
      drift.perplexity -= q.gather(1, next.narrow(0, first, count)).sum().item<double>();
      tokens += static_cast<double>(count);
    }
  }
  expect(tokens > 0, "Probe: no row has two tokens");
  return {std::max(drift.divergence / tokens, 0.0), drift.same_best / tokens,
          drift.largest_logit_gap, std::exp(drift.perplexity / tokens)};
}

}  // namespace burnish::weights
