#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "burnish/objectives/objective.h"

namespace burnish::objectives {

/// Evaluates several data sets. It gives their figures together, and then each one's with its name
/// in front. It does not train.
class BySource final : public Objective {
 public:
  using Parts = std::vector<std::pair<std::string, std::unique_ptr<Objective>>>;
  enum Weighing : uint8_t { kByTargets, kByRows };

  /// One part with no name is handed back as it is, and no part gives null.
  static std::unique_ptr<Objective> of(Parts parts, Weighing weighing);
  BySource(Parts parts, Weighing weighing) : parts_(std::move(parts)), weighing_(weighing) {}

  [[nodiscard]] int64_t rows() const override;
  [[nodiscard]] plan::Demand demand() const override { return {}; }
  [[nodiscard]] plan::LongestExample longest_example() const override;
  [[nodiscard]] uint64_t fingerprint() const override;
  void prepare(const Agenda& agenda) override;
  [[nodiscard]] Pending accumulate(const Update& update, const Execution& execution) override;
  [[nodiscard]] Outcome evaluate(const Execution& execution, int64_t updates) override;

 private:
  Parts parts_;
  Weighing weighing_;
};

}  // namespace burnish::objectives
