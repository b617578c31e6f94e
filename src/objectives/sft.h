#pragma once

#include <optional>

#include "burnish/data/dataset.h"
#include "burnish/objectives/objective.h"
#include "burnish/ops/cross_entropy.h"

namespace burnish::objectives {

/// Supervised fine-tuning: the targets' summed loss, over the number of targets in the whole
/// update. The mean such loss of the model's predictors is added, times `ahead_weight`. The model
/// and the data must outlive it.
class Sft final : public Objective {
 public:
  Sft(const nn::Decoder& model, const data::Dataset& data,
      const ops::CrossEntropyOptions& loss = {}, double ahead_weight = 0);

  [[nodiscard]] int64_t rows() const override { return std::ssize(data_.rows()); }
  [[nodiscard]] plan::Demand demand() const override;
  [[nodiscard]] plan::LongestExample longest_example() const override;
  [[nodiscard]] int64_t most_patches() const override { return most_patches_; }
  [[nodiscard]] uint64_t fingerprint() const override { return data_.fingerprint(); }
  void identify(RunIdentity& identity) const override;
  void foresee(std::span<const int64_t> rows, const Execution& execution) const override;
  [[nodiscard]] Pending accumulate(const Update& update, const Execution& execution) override;
  [[nodiscard]] Outcome evaluate(const Execution& execution, int64_t updates) override;

 private:
  struct Scored;
  class Tally;

  [[nodiscard]] std::vector<int64_t> documents_of(std::span<const int64_t> rows) const;
  /// The documents of each of this rank's micro-batches.
  [[nodiscard]] data::Groups deal(std::span<const int64_t> documents,
                                  const Execution& execution) const;
  /// Trains if there is a `noise_seed`.
  [[nodiscard]] Scored run(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed,
                           const Execution& execution) const;

  const nn::Decoder& model_;
  const data::Dataset& data_;
  ops::CrossEntropyOptions loss_;
  double ahead_weight_;
  int64_t most_patches_ = 0;
};

}  // namespace burnish::objectives
