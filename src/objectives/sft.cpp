#include "burnish/objectives/sft.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "burnish/core/error.h"
#include "burnish/objectives/demands.h"
#include "burnish/ops/device.h"
#include "burnish/parallel/dealing.h"
#include "burnish/parallel/head.h"
#include "burnish/parallel/passes.h"

namespace burnish::objectives {

using ops::TokenScore;

/// The scores of some documents' targets, as far as this rank reports them.
struct Sft::Scored {
  int64_t tokens = 0;
  std::vector<int64_t> documents;  // of each target
  std::vector<int64_t> depths;     // likewise, if there are predictors
  Tensor fault;                    // NaN if a loss is not finite, and else 0
  ops::Download scores;
};

/// Sums scores on the host.
class Sft::Tally {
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
    if (world.alone()) return;
    std::vector<double> own(sums_.begin(), sums_.end());
    own.insert(own.end(), {static_cast<double>(tokens_), static_cast<double>(targets_)});
    const std::vector<double> all = world.sum("summing losses", own);
    std::copy_n(all.begin(), sums_.size(), sums_.begin());
    tokens_ = std::llround(all[sums_.size()]);
    targets_ = std::llround(all.back());
    if (std::isfinite(sums_[TokenScore::kLoss] + sums_[kAhead])) return;
    for (const auto& theirs :
         world.exchange("naming rows", std::vector(broken_.begin(), broken_.end())))
      broken_.insert(theirs.begin(), theirs.end());
  }

  [[nodiscard]] const std::set<int64_t>& broken() const { return broken_; }

  /// The predictors' loss, summed over them.
  [[nodiscard]] double ahead() const { return sums_[kAhead] / static_cast<double>(targets_); }

  [[nodiscard]] Outcome outcome() const {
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
    : model_(model), data_(data), loss_(loss), ahead_weight_(ahead_weight) {
  require(ahead_weight == 0 || model.spec().predictors() > 0,
          "mtp_loss_scaling_factor is set, but the model was loaded without layers that predict "
          "further tokens. Load it with mtp=True, or give the trainer its name.");
  require(!model.spec().is_classifier,
          "A reward model cannot be fine-tuned. Use a language model.");
  data.require_fit(model.spec().vocab_size, model.spec().learned_positions);
  data.for_pictured([&](int64_t document) {
    const data::Batch batch = data.batch(std::array{document});
    nn::require_pictures(model.spec(), batch, data.place(document));
    most_patches_ = std::max(most_patches_, nn::count_patches(model.spec(), batch.pictures));
  });
}

plan::Demand Sft::demand() const {
  plan::Demand demand = demand_of(model_.spec(), data_);
  demand.predicts = ahead_weight_ > 0;
  return demand;
}

plan::LongestExample Sft::longest_example() const { return longest_of(data_); }

std::vector<int64_t> Sft::documents_of(std::span<const int64_t> rows) const {
  std::vector<int64_t> documents;
  for (const int64_t row : rows)
    std::ranges::copy(data_.rows().at(row), std::back_inserter(documents));
  return documents;
}

data::Groups Sft::deal(std::span<const int64_t> documents, const Execution& execution) const {
  std::vector<parallel::Item> items;
  for (const int64_t document : documents) {
    const data::Document& own = data_.documents()[document];
    items.push_back({own.length, own.targets, data_.pictures(document)});
  }
  data::Groups groups = parallel::deal(model_, items, execution.micro_batch_tokens);
  for (auto& members : groups) {
    for (int64_t& member : members) member = documents[member];
  }
  return groups;
}

void Sft::foresee(std::span<const int64_t> rows, const Execution& execution) const {
  for (const auto& documents : deal(documents_of(rows), execution))
    model_.vision()->foresee(data_.batch(documents));
}

Sft::Scored Sft::run(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed,
                     const Execution& execution) const {
  const data::Groups groups = deal(documents, execution);
  int64_t targets = 0;
  for (const int64_t document : documents) targets += data_.documents()[document].targets;
  const auto wide = at::TensorOptions(model_.device()).dtype(at::kFloat);
  int64_t tokens = 0;
  std::vector<int64_t> owners;
  std::vector<int64_t> depths;
  nn::ForwardOptions forward = execution.forward();
  forward.predicts = noise_seed && ahead_weight_ > 0;
  const int64_t predictors = model_.spec().predictors();
  const auto batch_at = [&](int64_t index) {
    data::Batch batch = data_.batch(groups[index], noise_seed);
    if (forward.predicts) batch.predict_ahead(predictors);
    return batch;
  };
  Tensors scores{ops::empty({0, TokenScore::kTokenScores}, wide)};
  const auto head = [&](int64_t index, const data::Batch& batch, const Tensor& hidden) {
    parallel::HeadOptions options{.loss = loss_};
    if (noise_seed) {
      options.weights = ops::empty({std::ssize(batch.targets.ids)}, wide)
                            .fill_(execution.loss_scale / static_cast<double>(targets));
    }
    if (forward.predicts) {
      options.weights.slice(0, std::ranges::count(batch.targets.depths, 0))
          .mul_(ahead_weight_ / static_cast<double>(predictors));
    }
    const ops::CrossEntropy result = parallel::cross_entropy(model_, batch, hidden, options);
    if (!model_.mesh().reports() || groups[index].empty()) return result.grad;
    tokens += batch.size();
    std::ranges::copy(batch.targets.documents, std::back_inserter(owners));
    std::ranges::copy(batch.targets.depths, std::back_inserter(depths));
    scores.push_back(result.scores);
    return result.grad;
  };
  parallel::run(model_, {std::ssize(groups), batch_at, head, forward, noise_seed.has_value()});
  const Tensor all = at::cat(scores);
  return {tokens, std::move(owners), std::move(depths),
          all.select(1, TokenScore::kLoss).mul(0).sum(), ops::Download(all)};
}

void Sft::identify(RunIdentity& identity) const {
  identity.fixed["the objective"] = "sft";
  identity.flexible["label_smoothing_factor"] = formatted("{}", loss_.label_smoothing);
  identity.flexible["loss_type"] = loss_.scale_by_probability ? "dft" : "nll";
  if (ahead_weight_ > 0)
    identity.flexible["mtp_loss_scaling_factor"] = formatted("{}", ahead_weight_);
}

Pending Sft::accumulate(const Update& update, const Execution& execution) {
  const std::vector<int64_t> documents = documents_of(update.rows);
  const Scored scored = run(documents, update.noise_seed, execution);
  return {scored.fault, [this, documents, scored] {
            Tally tally;
            tally.add(scored);
            tally.join(model_.mesh().world);
            Outcome outcome = tally.outcome();
            if (ahead_weight_ > 0) {
              const double ahead = tally.ahead() / static_cast<double>(model_.spec().predictors());
              outcome.metrics.front().second += ahead_weight_ * ahead;
              outcome.metrics.emplace_back("mtp_loss", ahead);
            }
            for (const int64_t document : documents) {
              if (tally.broken().empty() || tally.broken().contains(document)) {
                outcome.suspects.push_back(data_.place(document));
              }
            }
            return outcome;
          }};
}

Outcome Sft::evaluate(const Execution& execution, int64_t /*updates*/) {
  // A fixed number of documents at a time, so that memory does not grow with the data set.
  const int64_t at_once = 256 * model_.mesh().data.size();
  Tally tally;
  std::optional<Scored> previous;  // read only once the device has its next work
  for (const auto& documents : turns_of(std::ssize(data_.documents()), at_once)) {
    Scored next = run(documents, std::nullopt, execution);
    if (previous) tally.add(*previous);
    previous = std::move(next);
  }
  if (previous) tally.add(*previous);
  tally.join(model_.mesh().world);
  return tally.outcome();
}

}  // namespace burnish::objectives
