#pragma once

#include <array>
#include <string_view>

#include "burnish/plan/job.h"

namespace burnish::plan {

/// A rank's bytes at its peak.
struct Memory {
  double program = 0;
  double weights = 0;
  double other_models = 0;
  double gradients = 0;
  double optimizer = 0;  // with the bits that narrow weights drop
  double gathered = 0;   // the whole units that ZeRO is at work on
  double activations = 0;
  double logits = 0;
  double transient = 0;  // what generation, evaluation or the optimizer's step needs beyond those
  double slack = 0;      // freed pages that a process on the CPU keeps
  double offloaded = 0;  // to the host or a disk, and not in the total

  static constexpr std::array<std::pair<std::string_view, double Memory::*>, 10> kParts{
      {{"program", &Memory::program},
       {"weights", &Memory::weights},
       {"other_models", &Memory::other_models},
       {"gradients", &Memory::gradients},
       {"optimizer", &Memory::optimizer},
       {"gathered", &Memory::gathered},
       {"activations", &Memory::activations},
       {"logits", &Memory::logits},
       {"passing", &Memory::transient},
       {"slack", &Memory::slack}}};

  [[nodiscard]] double total() const;
  /// What stays from one update to the next.
  [[nodiscard]] double persistent() const {
    return program + weights + other_models + gradients + optimizer;
  }
};

Memory memory_of(const ShardedJob& run, const MemoryPolicy& way, const ShardedJob::Stage& stage);
/// On the stage that needs most.
Memory memory_of(const ShardedJob& run, const MemoryPolicy& way);

/// What the options leave open.
struct MemoryOverrides {
  int64_t micro_batch_tokens = 0;  // 0 to choose
  std::optional<bool> recompute;   // all or nothing; unset to choose
};

/// The ways that a wish allows, from the fastest to the leanest.
std::vector<MemoryPolicy> candidate_policies(const ShardedJob& run, const MemoryOverrides& wish);
/// The first way under which the stage leaves a tenth of the job's limit free, or else the last.
int64_t first_to_fit(const ShardedJob& run, std::span<const MemoryPolicy> ways,
                     const ShardedJob::Stage& stage);
/// The way that a run takes.
MemoryPolicy choose_policy(const ShardedJob& run, const MemoryOverrides& wish);

/// For a job that does not fit: its need, and changes that would each lower it further.
std::string explain_out_of_memory(const ShardedJob& run, const MemoryOverrides& wish,
                                  const Memory& need);

}  // namespace burnish::plan
