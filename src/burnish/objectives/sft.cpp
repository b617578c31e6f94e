#include "burnish/objectives/sft.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "burnish/core/error.h"
#include "burnish/objectives/workload.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/parallel/load_balancing.h"
#include "burnish/parallel/pipeline_schedule.h"
#include "burnish/parallel/vocab_parallel_cross_entropy.h"

namespace burnish::objectives {

using ops::TokenScore;

/// The scores of some documents' targets, as far as this rank reports them.
struct Sft::Scored {
  int64_t tokens = 0;
  std::vector<int64_t> documents;  // of each target
  std::vector<int64_t> depths;     // likewise, if there are predictors
  Tensor fault;                    // NaN if a loss is not finite, and else 0
  ops::AsyncHostCopy scores;
};

/// Sums scores on the host.
class Sft::Accumulator {
 public:
  void add(const Scored& scored) {
    const Tensor host = scored.scores.get();
    const float* score = host.const_data_ptr<float>();
    for (size_t i = 0; i < scored.documents.size(); ++i, score += TokenScore::kTokenScores) {
      if (!std::isfinite(score[TokenScore::kLoss])) broken_.insert(scored.documents[i]);
      if (!scored.depths.empty() && scored.depths[i] > 0) {
        sums_[kAhead] += score[TokenScore::kLoss];
        continue;
      }
      for (size_t which = 0; which < kAhead; ++which) sums_.at(which) += score[which];
      ++targets_;
    }
    tokens_ += scored.tokens;
  }

  /// Adds the other ranks' tallies.
  void join(const comm::Group& world) {
    if (world.is_single_rank()) return;
    std::vector<double> own(sums_.begin(), sums_.end());
    own.insert(own.end(), {static_cast<double>(tokens_), static_cast<double>(targets_)});
    const std::vector<double> all = world.host_sum("summing losses", own);
    std::copy_n(all.begin(), sums_.size(), sums_.begin());
    tokens_ = std::llround(all[sums_.size()]);
    targets_ = std::llround(all.back());
    if (std::isfinite(sums_[TokenScore::kLoss] + sums_[kAhead])) return;
    for (const auto& theirs :
         world.all_gather_object("naming rows", std::vector(broken_.begin(), broken_.end())))
      broken_.insert(theirs.begin(), theirs.end());
  }

  [[nodiscard]] const std::set<int64_t>& broken() const { return broken_; }

  /// The predictors' loss, summed over them.
  [[nodiscard]] double ahead() const { return sums_[kAhead] / static_cast<double>(targets_); }

  [[nodiscard]] StepResult outcome() const {
    const auto mean = [&](TokenScore score) {
      return sums_.at(score) / static_cast<double>(targets_);
    };
    return {.metrics = {{"loss", mean(TokenScore::kLoss)},
                        {"entropy", mean(TokenScore::kEntropy)},
                        {"mean_token_accuracy", mean(TokenScore::kCorrect)}},
            .tokens = tokens_,
            .targets = targets_};
  }

 private:
  static constexpr size_t kAhead = TokenScore::kTokenScores;
  std::array<double, kAhead + 1> sums_{};
  int64_t tokens_ = 0;
  int64_t targets_ = 0;
  std::set<int64_t> broken_;
};

Sft::Sft(const nn::Decoder& model, const data::Dataset& data, const ops::CrossEntropyOptions& loss,
         double ahead_weight)
    : model_(model), data_(data), loss_(loss), mtp_loss_weight_(ahead_weight) {
  require(ahead_weight == 0 || model.spec().num_mtp_layers() > 0,
          "mtp_loss_scaling_factor is set, but the model was loaded without layers that predict "
          "further tokens. Load it with mtp=True, or give the trainer its name.");
  require(!model.spec().is_classifier,
          "A reward model cannot be fine-tuned. Use a language model.");
  data.check_model_limits(model.spec().vocab_size, model.spec().learned_positions);
  data.for_each_with_images([&](int64_t document) {
    const data::Batch batch = data.batch(std::array{document});
    nn::validate_images(model.spec(), batch, data.location(document));
    max_patches_ = std::max(max_patches_, nn::count_patches(model.spec(), batch.images));
  });
}

plan::Workload Sft::workload() const {
  plan::Workload demand = workload_of(model_.spec(), data_);
  demand.run_mtp = mtp_loss_weight_ > 0;
  return demand;
}

plan::LongestExample Sft::longest_example() const { return longest_of(data_); }

std::vector<int64_t> Sft::documents_of(std::span<const int64_t> rows) const {
  std::vector<int64_t> documents;
  for (const int64_t row : rows)
    std::ranges::copy(data_.sequences().at(row), std::back_inserter(documents));
  return documents;
}

data::Groups Sft::assign_micro_batches(std::span<const int64_t> documents,
                                       const ExecutionOptions& execution) const {
  std::vector<parallel::WorkItem> items;
  for (const int64_t document : documents) {
    const data::Document& own = data_.documents()[document];
    items.push_back({own.length, own.targets, data_.images(document)});
  }
  data::Groups groups = parallel::assign_micro_batches(model_, items, execution.micro_batch_tokens);
  for (auto& members : groups) {
    for (int64_t& member : members) member = documents[member];
  }
  return groups;
}

void Sft::prefetch_images(std::span<const int64_t> rows, const ExecutionOptions& execution) const {
  for (const auto& documents : assign_micro_batches(documents_of(rows), execution))
    model_.vision()->prefetch(data_.batch(documents));
}

Sft::Scored Sft::run(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed,
                     const ExecutionOptions& execution) const {
  const data::Groups groups = assign_micro_batches(documents, execution);
  int64_t targets = 0;
  for (const int64_t document : documents) targets += data_.documents()[document].targets;
  const auto wide = at::TensorOptions(model_.device()).dtype(at::kFloat);
  int64_t tokens = 0;
  std::vector<int64_t> owners;
  std::vector<int64_t> depths;
  nn::ForwardOptions forward = execution.forward_options();
  forward.run_mtp = noise_seed && mtp_loss_weight_ > 0;
  const int64_t predictors = model_.spec().num_mtp_layers();
  const auto batch_at = [&](int64_t index) {
    data::Batch batch = data_.batch(groups[index], noise_seed);
    if (forward.run_mtp) batch.add_mtp_targets(predictors);
    return batch;
  };
  Tensors scores{ops::empty({0, TokenScore::kTokenScores}, wide)};
  const auto head = [&](int64_t index, const data::Batch& batch, const Tensor& hidden) {
    parallel::HeadOptions options{.loss = loss_};
    if (noise_seed) {
      options.weights = ops::empty({std::ssize(batch.targets.ids)}, wide)
                            .fill_(execution.loss_scale / static_cast<double>(targets));
    }
    if (forward.run_mtp) {
      options.weights.slice(0, std::ranges::count(batch.targets.mtp_depths, 0))
          .mul_(mtp_loss_weight_ / static_cast<double>(predictors));
    }
    const ops::CrossEntropyResult result =
        parallel::vocab_parallel_cross_entropy(model_, batch, hidden, options);
    if (!model_.mesh().is_reporting_rank() || groups[index].empty()) return result.grad;
    tokens += batch.size();
    std::ranges::copy(batch.targets.documents, std::back_inserter(owners));
    std::ranges::copy(batch.targets.mtp_depths, std::back_inserter(depths));
    scores.push_back(result.scores);
    return result.grad;
  };
  parallel::run_schedule(model_,
                         {std::ssize(groups), batch_at, head, forward, noise_seed.has_value()});
  const Tensor all = at::cat(scores);
  return {tokens, std::move(owners), std::move(depths),
          all.select(1, TokenScore::kLoss).mul(0).sum(), ops::AsyncHostCopy(all)};
}

void Sft::add_to_signature(RunSignature& identity) const {
  identity.strict["the objective"] = "sft";
  identity.advisory["label_smoothing_factor"] = formatted("{}", loss_.label_smoothing);
  identity.advisory["loss_type"] = loss_.scale_by_probability ? "dft" : "nll";
  if (mtp_loss_weight_ > 0)
    identity.advisory["mtp_loss_scaling_factor"] = formatted("{}", mtp_loss_weight_);
}

PendingResult Sft::forward_backward(const StepInput& update, const ExecutionOptions& execution) {
  const std::vector<int64_t> documents = documents_of(update.indices);
  const Scored scored = run(documents, update.dropout_seed, execution);
  return {scored.fault, [this, documents, scored] {
            Accumulator tally;
            tally.add(scored);
            tally.join(model_.mesh().world);
            StepResult outcome = tally.outcome();
            if (mtp_loss_weight_ > 0) {
              const double ahead =
                  tally.ahead() / static_cast<double>(model_.spec().num_mtp_layers());
              outcome.metrics.front().second += mtp_loss_weight_ * ahead;
              outcome.metrics.emplace_back("mtp_loss", ahead);
            }
            for (const int64_t document : documents) {
              if (tally.broken().empty() || tally.broken().contains(document)) {
                outcome.suspect_rows.push_back(data_.location(document));
              }
            }
            return outcome;
          }};
}

StepResult Sft::evaluate(const ExecutionOptions& execution, int64_t /*updates*/) {
  // A fixed number of documents at a time, so that memory does not grow with the data set.
  const int64_t at_once = 256 * model_.mesh().data.size();
  Accumulator tally;
  std::optional<Scored> previous;  // read only once the device has its next work
  for (const auto& documents : index_chunks(std::ssize(data_.documents()), at_once)) {
    Scored next = run(documents, std::nullopt, execution);
    if (previous) tally.add(*previous);
    previous = std::move(next);
  }
  if (previous) tally.add(*previous);
  tally.join(model_.mesh().world);
  return tally.outcome();
}

}  // namespace burnish::objectives
