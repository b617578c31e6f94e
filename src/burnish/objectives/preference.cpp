// DPO and KTO: the answers are given, so the reference scores them all before the run.

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/objectives/method.h"
#include "burnish/objectives/workload.h"
#include "burnish/ops/loss/preference_loss.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::objectives {
namespace {

using ops::TokenScore;

/// The rows that an evaluation takes as one update.
constexpr int64_t kEvaluatedAtOnce = 64;

class Preference : public PromptObjective {
 public:
  void prepare(const RunPlan& agenda) override {
    if (method_.reference() == nullptr) return;
    const auto each = [&](const std::function<void(CompletionGroups)>& take) {
      const auto take_rows = [&](std::span<const int64_t> rows) {
        take(groups_at(rows));
        take(further_exchanges(rows));
      };
      if (!agenda.indices_at)
        std::ranges::for_each(index_chunks(size(), kEvaluatedAtOnce), take_rows);
      for (int64_t update = 0; update < agenda.total_steps; ++update)
        take_rows(agenda.indices_at(update));
    };
    method_.reference()->prepare(each, agenda);
  }

  void prefetch_images(std::span<const int64_t> rows,
                       const ExecutionOptions& execution) const override {
    for (const MicroBatch& part : make_micro_batches(model(), groups_at(rows), {execution}, true))
      model().vision()->prefetch(part.batch);
  }

  PendingResult forward_backward(const StepInput& update,
                                 const ExecutionOptions& execution) override {
    return run(update.indices, {execution, method_.dropout_seed(update)}, true);
  }

  StepResult evaluate(const ExecutionOptions& execution, int64_t /*updates*/) override {
    const auto covers = [&](const std::string& figure, int64_t row) {
      return !data_.has_labels() ||
             !figure.ends_with(data_.desirable(row) ? "/rejected" : "/chosen");
    };
    return evaluate_in_chunks(
        size(), kEvaluatedAtOnce,
        [&](std::span<const int64_t> rows) { return run(rows, {execution}, false); }, covers);
  }

 protected:
  using PromptObjective::PromptObjective;

  /// What the reference must score besides the rows' own answers.
  [[nodiscard]] virtual std::vector<data::CompletionGroup> further_exchanges(
      std::span<const int64_t> /*rows*/) const {
    return {};
  }
  virtual PendingResult run(std::span<const int64_t> rows, const ScoringOptions& options,
                            bool training) = 0;

  /// `chosen` is bool [answers].
  static DeviceMetrics figures_of(const ops::PreferenceTerms& terms, const Tensor& scores,
                                  const ops::Completions& answers, const Tensor& chosen) {
    DeviceMetrics figures(terms.loss);
    figures.add("entropy", scores.select(1, TokenScore::kEntropy).mean());
    for (const auto& [side, picked] :
         {std::pair{"chosen", chosen}, {"rejected", chosen.logical_not()}}) {
      figures.add_mean(formatted("rewards/{}", side), terms.rewards, picked);
      figures.add_mean(formatted("logps/{}", side), terms.log_probs, picked);
      figures.add_mean(formatted("logits/{}", side), scores.select(1, TokenScore::kMeanLogit),
                       answers.broadcast(picked));
    }
    const auto mean = [&](const Tensor& picked) {
      return (terms.rewards * picked).sum() / picked.sum();
    };
    figures.add("rewards/margins", mean(chosen) - mean(chosen.logical_not()));
    return figures;
  }
};

class Dpo final : public Preference {
 public:
  Dpo(Method& method, const data::PromptDataset& data, ops::DpoOptions loss)
      : Preference(method, data, 2), loss_(std::move(loss)) {}

 private:
  PendingResult run(std::span<const int64_t> rows, const ScoringOptions& options,
                    bool training) override {
    const auto exchanges = groups_at(rows);
    const ops::Completions answers = completion_segments(exchanges, model().device());
    ReferenceModel* reference = method_.reference();
    const Tensor anchor =
        reference != nullptr ? reference->log_probs(exchanges, options.execution) : Tensor();
    const auto terms_of = [&](const Tensor& log_probs, const Tensor& scores) {
      return ops::dpo_loss(log_probs, anchor, answers, loss_,
                           scores.select(1, TokenScore::kLogSquares));
    };
    const auto loss = [&](const Tensor& log_probs, const Tensor& scores) {
      return terms_of(log_probs, scores).loss;
    };
    const LossScope reach = loss_.couples_pairs() ? LossScope::kBatch : LossScope::kGroup;
    const Tensor scores = training ? loss_forward_backward(model(), exchanges, options, loss, reach)
                                   : score(model(), exchanges, options);

    const ops::PreferenceTerms terms = terms_of(log_probs_in(scores), scores);
    const Tensor chosen =
        answers.lengths.new_ones(answers.lengths.sizes()).cumsum(0).remainder(2).eq(1);
    const Tensor pairs = terms.rewards.view({-1, 2});
    DeviceMetrics figures = figures_of(terms, scores, answers, chosen);
    figures.add("rewards/accuracies",
                pairs.select(1, 0).gt(pairs.select(1, 1)).to(at::kFloat).mean());
    figures.add_mean("mean_token_accuracy", scores.select(1, TokenScore::kCorrect),
                     answers.broadcast(chosen));
    return figures.pending(result_for(exchanges));
  }

  ops::DpoOptions loss_;
};

class Kto final : public Preference {
 public:
  Kto(Method& method, const data::PromptDataset& data, const ops::KtoOptions& loss)
      : Preference(method, data, 1), loss_(loss) {
    require(data.has_labels(), "KTO needs a label for each row. Mark each as desirable or not.");
    if (loss.uses_kl) static_cast<void>(partner_of(std::vector<int64_t>{0}, 0));
  }

 private:
  /// The nearest earlier row with another prompt: of the update, or else of the data.
  [[nodiscard]] int64_t partner_of(std::span<const int64_t> rows, int64_t index) const {
    const auto differs = [&](int64_t row) {
      return data_.completion_group(row).hash_prompt().value() !=
             data_.completion_group(rows[index]).hash_prompt().value();
    };
    const int64_t count = std::ssize(rows);
    for (int64_t back = 1; back < count; ++back) {
      if (const int64_t row = rows[(index + count - back) % count]; differs(row)) return row;
    }
    for (int64_t back = 1; back < data_.size(); ++back) {
      if (const int64_t row = (rows[index] + data_.size() - back) % data_.size(); differs(row))
        return row;
    }
    reject(
        "KTO joins each prompt to another prompt's completion, but all rows have the prompt of {}. "
        "Add other prompts, or set loss_type to apo_zero_unpaired.",
        data_.location(rows[index]));
  }

  [[nodiscard]] std::vector<data::CompletionGroup> further_exchanges(
      std::span<const int64_t> rows) const override {
    std::vector<data::CompletionGroup> mismatched;
    for (int64_t i = 0; loss_.uses_kl && i < std::ssize(rows); ++i) {
      mismatched.push_back(data_.mismatched(rows[i], partner_of(rows, i)));
    }
    return mismatched;
  }

  PendingResult run(std::span<const int64_t> rows, const ScoringOptions& options,
                    bool training) override {
    const at::Device device = model().device();
    ReferenceModel& reference = *method_.reference();
    const auto mismatched = further_exchanges(rows);
    const Tensor drift = log_probs_in(score(model(), mismatched, options)) -
                         reference.log_probs(mismatched, options.execution);
    const Tensor kl = (drift.sum() / std::ssize(rows)).clamp_min(0);

    const auto exchanges = groups_at(rows);
    const ops::Completions answers = completion_segments(exchanges, device);
    const Tensor anchor = reference.log_probs(exchanges, options.execution);
    std::vector<int32_t> labels;
    for (const int64_t row : rows) labels.push_back(data_.desirable(row) ? 1 : 0);
    const Tensor desirable = ops::to_tensor(labels, device).ne(0);
    const auto terms_of = [&](const Tensor& log_probs) {
      return ops::kto_loss(log_probs, anchor, answers, desirable, kl, loss_);
    };
    const auto loss = [&](const Tensor& log_probs, const Tensor& /*scores*/) {
      return terms_of(log_probs).loss;
    };
    const Tensor scores =
        training ? loss_forward_backward(model(), exchanges, options, loss, LossScope::kCompletion)
                 : score(model(), exchanges, options);

    DeviceMetrics figures = figures_of(terms_of(log_probs_in(scores)), scores, answers, desirable);
    figures.add("kl", kl);
    return figures.pending(result_for(exchanges));
  }

  ops::KtoOptions loss_;
};

/// `scorings` are the policy's own, without a gradient.
auto demand_with(bool scorings) {
  return [scorings](const nn::DecoderSpec& model, const data::PromptDataset& data) {
    plan::Workload demand = workload_of(model, data, true);
    demand.no_grad_passes = scorings ? 1 : 0;
    demand.needs_all_logprobs = true;
    return demand;
  };
}

}  // namespace

Method::Spec dpo_spec(const Fields& options) {
  const auto loss = ops::DpoOptions::read(options);
  return {[loss](Method& method, const data::PromptDataset& data) {
            return std::make_unique<Dpo>(method, data, loss);
          },
          demand_with(false),
          loss.needs_reference() ? Method::Spec::kFixedCompletions : Method::Spec::kNoReference,
          ReferenceSync::read(options)};
}

Method::Spec kto_spec(const Fields& options) {
  const auto loss = ops::KtoOptions::read(options);
  return {[loss](Method& method, const data::PromptDataset& data) {
            return std::make_unique<Kto>(method, data, loss);
          },
          demand_with(loss.uses_kl), Method::Spec::kFixedCompletions, ReferenceSync::read(options)};
}

}  // namespace burnish::objectives
