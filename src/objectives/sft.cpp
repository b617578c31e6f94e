#include "burnish/objectives/sft.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "burnish/core/error.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/device.h"

namespace burnish::objectives {

using ops::TokenScore;

/// The scores of some documents' targets.
struct Sft::Scored {
  int64_t tokens = 0;
  std::vector<int64_t> documents;  // of each target
  Tensor fault;                    // NaN if a loss is not finite, and else 0
  ops::Download scores;
};

/// Sums scores on the host.
class Sft::Tally {
 public:
  void add(const Scored& scored) {
    const Tensor host = scored.scores.get();
    const float* score = host.const_data_ptr<float>();
    for (const int64_t document : scored.documents) {
      if (!std::isfinite(score[TokenScore::kLoss])) broken_.insert(document);
      for (double& sum : sums_) sum += *score++;
    }
    tokens_ += scored.tokens;
    targets_ += std::ssize(scored.documents);
  }

  [[nodiscard]] const std::set<int64_t>& broken() const { return broken_; }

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
  std::array<double, TokenScore::kTokenScores> sums_{};
  int64_t tokens_ = 0;
  int64_t targets_ = 0;
  std::set<int64_t> broken_;
};

Sft::Sft(const nn::Decoder& model, const data::Dataset& data, const ops::CrossEntropyOptions& loss)
    : model_(model), data_(data), loss_(loss) {
  require(!model.spec().is_classifier,
          "A reward model cannot be fine-tuned. Use a language model.");
  data.require_fit(model.spec().vocab_size, model.spec().learned_positions);
}

Sft::Scored Sft::run(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed,
                     const Execution& execution) const {
  const c10::AutoGradMode grad_mode(noise_seed.has_value());
  std::vector<int64_t> lengths;
  int64_t targets = 0;
  for (const int64_t document : documents) {
    lengths.push_back(data_.documents()[document].length);
    targets += data_.documents()[document].targets;
  }
  const at::Device device = model_.device();
  int64_t tokens = 0;
  std::vector<int64_t> owners;
  Tensors scores;
  for (auto& members : data::split_evenly(lengths, execution.micro_batch_tokens)) {
    for (int64_t& member : members) member = documents[member];
    const data::Batch batch = data_.batch(members, noise_seed);
    const Tensor hidden = model_.forward(batch, batch.targets.states, execution.forward());
    Tensor weights;
    if (noise_seed) {
      weights = ops::empty({hidden.size(0)}, at::TensorOptions(device).dtype(at::kFloat))
                    .fill_(execution.loss_scale / static_cast<double>(targets));
    }
    const ops::CrossEntropy result = ops::linear_cross_entropy(
        hidden, {model_.head()}, ops::to_tensor(batch.targets.ids, device), weights, loss_);
    ops::backward({hidden}, {result.grad});
    tokens += batch.size();
    std::ranges::copy(batch.targets.documents, std::back_inserter(owners));
    scores.push_back(result.scores);
  }
  const Tensor all = at::cat(scores);
  return {tokens, std::move(owners), all.select(1, TokenScore::kLoss).mul(0).sum(),
          ops::Download(all)};
}

void Sft::identify(RunIdentity& identity) const {
  identity.fixed["the objective"] = "sft";
  identity.flexible["label_smoothing_factor"] = formatted("{}", loss_.label_smoothing);
  identity.flexible["loss_type"] = loss_.scale_by_probability ? "dft" : "nll";
}

Pending Sft::accumulate(const Update& update, const Execution& execution) {
  std::vector<int64_t> documents;
  for (const int64_t row : update.rows)
    std::ranges::copy(data_.rows().at(row), std::back_inserter(documents));
  const Scored scored = run(documents, update.noise_seed, execution);
  return {scored.fault, [this, documents, scored] {
            Tally tally;
            tally.add(scored);
            Outcome outcome = tally.outcome();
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
  constexpr int64_t kDocuments = 256;
  Tally tally;
  std::optional<Scored> previous;  // read only once the device has its next work
  for (const auto& documents : turns_of(std::ssize(data_.documents()), kDocuments)) {
    Scored next = run(documents, std::nullopt, execution);
    if (previous) tally.add(*previous);
    previous = std::move(next);
  }
  if (previous) tally.add(*previous);
  return tally.outcome();
}

}  // namespace burnish::objectives
