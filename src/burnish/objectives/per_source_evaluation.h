#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "burnish/objectives/objective.h"

namespace burnish::objectives {

/// Evaluates several datasets. It reports their combined metrics, and then each one's, prefixed
/// with its name. It cannot train.
class PerSourceEvaluation final : public Objective {
 public:
  using Sources = std::vector<std::pair<std::string, std::unique_ptr<Objective>>>;
  enum Weighting : uint8_t { kByTargets, kByExamples };

  /// Returns a single unnamed source as it is, and null for no sources.
  static std::unique_ptr<Objective> create(Sources sources, Weighting weighting);
  PerSourceEvaluation(Sources sources, Weighting weighting)
      : sources_(std::move(sources)), weighting_(weighting) {}

  [[nodiscard]] int64_t size() const override;
  [[nodiscard]] plan::Workload workload() const override { return {}; }
  [[nodiscard]] plan::LongestExample longest_example() const override;
  [[nodiscard]] uint64_t fingerprint() const override;
  void prepare(const RunPlan& run_plan) override;
  [[nodiscard]] PendingResult forward_backward(const StepInput& input,
                                               const ExecutionOptions& execution) override;
  [[nodiscard]] StepResult evaluate(const ExecutionOptions& execution,
                                    int64_t global_step) override;

 private:
  Sources sources_;
  Weighting weighting_;
};

}  // namespace burnish::objectives
