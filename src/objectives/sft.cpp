#include "burnish/objectives/sft.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "burnish/ops/autograd.h"

namespace burnish::objectives {

using ops::TokenScore;

/// Sums the scores of micro-batches on the host.
class Sft::Tally {
 public:
  void add(const data::Batch& batch, const Tensor& scores) {
    const Tensor host = scores.cpu().contiguous();
    const float* score = host.const_data_ptr<float>();
    for (const int64_t document : batch.targets.documents) {
      if (!std::isfinite(score[TokenScore::kLoss])) broken_.insert(document);
      for (double& sum : sums_) sum += *score++;
    }
    tokens_ += batch.size();
    targets_ += std::ssize(batch.targets.ids);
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
  data.require_fit(model.spec().vocab_size, model.spec().learned_positions);
}

int64_t Sft::longest_row() const {
  int64_t longest = 0;
  for (const auto& row : data_.rows()) {
    int64_t length = 0;
    for (const int64_t document : row) length += data_.documents()[document].length;
    longest = std::max(longest, length);
  }
  return longest;
}

void Sft::run(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed,
              const Execution& execution, Tally& tally) const {
  const c10::AutoGradMode grad_mode(noise_seed.has_value());
  std::vector<int64_t> lengths;
  int64_t targets = 0;
  for (const int64_t document : documents) {
    lengths.push_back(data_.documents()[document].length);
    targets += data_.documents()[document].targets;
  }
  const at::Device device = model_.device();
  std::vector<std::pair<data::Batch, Tensor>> scored;
  for (auto& members : data::split_evenly(lengths, execution.micro_batch_tokens)) {
    for (int64_t& member : members) member = documents[member];
    data::Batch batch = data_.batch(members, noise_seed);
    const Tensor hidden =
        model_.forward(batch, batch.targets.states, {.recompute = execution.recompute});
    Tensor weights;
    if (noise_seed) {
      weights = ops::empty({hidden.size(0)}, at::TensorOptions(device).dtype(at::kFloat))
                    .fill_(1 / static_cast<double>(targets));
    }
    const ops::CrossEntropy result = ops::linear_cross_entropy(
        hidden, model_.head(), ops::to_tensor(batch.targets.ids, device), weights, loss_);
    ops::backward({hidden}, {result.grad});
    scored.emplace_back(std::move(batch), result.scores);
  }
  // Only now, so that the host does not wait for the device between micro-batches.
  for (const auto& [batch, scores] : scored) tally.add(batch, scores);
}

Outcome Sft::accumulate(std::span<const int64_t> rows, uint64_t noise_seed,
                        const Execution& execution) const {
  std::vector<int64_t> documents;
  for (const int64_t row : rows)
    std::ranges::copy(data_.rows().at(row), std::back_inserter(documents));
  Tally tally;
  run(documents, noise_seed, execution, tally);
  Outcome outcome = tally.outcome();
  for (const int64_t document : documents) {
    if (tally.broken().empty() || tally.broken().contains(document)) {
      outcome.suspects.push_back(data_.place(document));
    }
  }
  return outcome;
}

Outcome Sft::evaluate(const Execution& execution) const {
  // A fixed number of documents at a time, so that memory does not grow with the data set.
  constexpr int64_t kDocuments = 256;
  const int64_t count = std::ssize(data_.documents());
  Tally tally;
  for (int64_t first = 0; first < count; first += kDocuments) {
    std::vector<int64_t> documents(std::min(kDocuments, count - first));
    std::iota(documents.begin(), documents.end(), first);
    run(documents, std::nullopt, execution, tally);
  }
  return tally.outcome();
}

}  // namespace burnish::objectives
