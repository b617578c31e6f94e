#pragma once

#include <optional>

#include "burnish/data/dataset.h"
#include "burnish/objectives/objective.h"
#include "burnish/ops/loss/cross_entropy.h"

namespace burnish::objectives {

/// Supervised fine-tuning: the targets' summed loss, over the number of targets in the whole
/// update. The mean such loss of the model's predictors is added, times `ahead_weight`. The model
/// and the data must outlive it.
class Sft final : public Objective {
 public:
  Sft(const nn::Decoder& model, const data::Dataset& data,
      const ops::CrossEntropyOptions& loss = {}, double ahead_weight = 0);

  [[nodiscard]] int64_t size() const override { return std::ssize(data_.sequences()); }
  [[nodiscard]] plan::Workload workload() const override;
  [[nodiscard]] plan::LongestExample longest_example() const override;
  [[nodiscard]] int64_t max_patches() const override { return max_patches_; }
  [[nodiscard]] uint64_t fingerprint() const override { return data_.fingerprint(); }
  void add_to_signature(RunSignature& identity) const override;
  void prefetch_images(std::span<const int64_t> rows,
                       const ExecutionOptions& execution) const override;
  [[nodiscard]] PendingResult forward_backward(const StepInput& update,
                                               const ExecutionOptions& execution) override;
  [[nodiscard]] StepResult evaluate(const ExecutionOptions& execution, int64_t updates) override;

 private:
  struct Scored;
  class Accumulator;

  [[nodiscard]] std::vector<int64_t> documents_of(std::span<const int64_t> rows) const;
  /// The documents of each of this rank's micro-batches.
  [[nodiscard]] data::Groups assign_micro_batches(std::span<const int64_t> documents,
                                                  const ExecutionOptions& execution) const;
  /// Trains if there is a `noise_seed`.
  [[nodiscard]] Scored run(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed,
                           const ExecutionOptions& execution) const;

  const nn::Decoder& model_;
  const data::Dataset& data_;
  ops::CrossEntropyOptions loss_;
  double mtp_loss_weight_;
  int64_t max_patches_ = 0;
};

}  // namespace burnish::objectives
