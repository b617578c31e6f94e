#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "burnish/objectives/objective.h"

namespace burnish::objectives {

/// Evaluates several data sets. It gives their figures together, and then each one's with its name
/// in front. It does not train.
class PerSourceEvaluation final : public Objective {
 public:
  using Sources = std::vector<std::pair<std::string, std::unique_ptr<Objective>>>;
  enum Weighting : uint8_t { kByTargets, kByExamples };

  /// One part with no name is handed back as it is, and no part gives null.
  static std::unique_ptr<Objective> create(Sources parts, Weighting weighing);
  PerSourceEvaluation(Sources parts, Weighting weighing)
      : sources_(std::move(parts)), weighting_(weighing) {}

  [[nodiscard]] int64_t size() const override;
  [[nodiscard]] plan::Workload workload() const override { return {}; }
  [[nodiscard]] plan::LongestExample longest_example() const override;
  [[nodiscard]] uint64_t fingerprint() const override;
  void prepare(const RunPlan& agenda) override;
  [[nodiscard]] PendingResult forward_backward(const StepInput& update,
                                               const ExecutionOptions& execution) override;
  [[nodiscard]] StepResult evaluate(const ExecutionOptions& execution, int64_t updates) override;

 private:
  Sources sources_;
  Weighting weighting_;
};

}  // namespace burnish::objectives
