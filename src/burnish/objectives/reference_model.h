#pragma once

#include <functional>
#include <memory>

#include "burnish/core/fields.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/objectives/log_prob_cache.h"
#include "burnish/objectives/scoring.h"

namespace burnish::objectives {

struct ReferenceSource {
  /// Loads the reference model, for when the policy's weights have changed. Required if `separate`.
  std::function<std::shared_ptr<const nn::Backbone>()> load;
  bool separate = false;  // a different model, rather than the initial policy
};

/// TRL's sync_ref_model: every `steps` steps, reference = lerp(reference, policy, mixup_alpha).
struct ReferenceSync {
  int64_t steps = 0;  // 0 is never
  double mixup_alpha = 0.6;

  static ReferenceSync read(const Fields& fields);
};

/// The reference model of DPO, KTO and GRPO. For fixed completions it is only a cache of
/// log-probabilities. For sampled completions, or when synced, it is a copy of the trainable
/// weights that is swapped with the policy's for a forward pass.
class ReferenceModel {
 public:
  ReferenceModel(nn::Backbone& policy, ReferenceSource source, ReferenceSync sync,
                 bool for_sampled_completions);

  /// Precomputes the log-probabilities of all groups that `for_each_batch` visits, unless cached.
  void prepare(
      const std::function<void(const std::function<void(CompletionGroups)>&)>& for_each_batch,
      const RunPlan& run_plan);
  [[nodiscard]] bool syncs_after(int64_t global_step) const {
    return sync_.steps > 0 && global_step % sync_.steps == 0;
  }
  /// Called after each step.
  void sync_with_policy(int64_t global_step);
  /// fp32 [tokens] on the policy's device.
  [[nodiscard]] Tensor log_probs(CompletionGroups groups, const ExecutionOptions& execution,
                                 double temperature = 1);

  void add_to_signature(RunSignature& signature) const;
  void save(store::FolderContents& checkpoint) const;
  void restore(const store::Path& folder);

 private:
  [[nodiscard]] bool cached() const { return !for_sampled_completions_ && sync_.steps == 0; }
  [[nodiscard]] uint64_t key_of(const data::CompletionGroup& group, data::TokenSpan completion,
                                const ExecutionOptions& execution) const;
  [[nodiscard]] std::shared_ptr<const nn::Backbone> open();
  [[nodiscard]] Tensor score_with_copy(CompletionGroups groups, const ScoringOptions& options);

  [[nodiscard]] std::vector<models::WeightBinding> bind_copy() const;
  /// Scores completions and adds them to the cache.
  void precompute(CompletionGroups missing, const RunPlan& run_plan);

  nn::Backbone& policy_;
  ReferenceSource source_;
  ReferenceSync sync_;
  bool for_sampled_completions_;
  std::shared_ptr<const nn::Backbone> separate_;  // while it is loaded
  uint64_t fingerprint_;
  std::vector<ops::MasterWeight> copy_;  // one per trainable flat buffer, or empty

  LogProbCache cache_;
};

}  // namespace burnish::objectives
