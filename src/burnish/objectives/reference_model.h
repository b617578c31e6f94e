#pragma once

#include <functional>
#include <memory>

#include "burnish/core/fields.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/objectives/log_prob_cache.h"
#include "burnish/objectives/scoring.h"

namespace burnish::objectives {

struct ReferenceSource {
  /// Gives the reference when the policy no longer is it. Optional unless `separate`.
  std::function<std::shared_ptr<const nn::Decoder>()> load;
  bool separate = false;  // as against the policy as it is now
};

/// TRL's sync_ref_model: every `steps` updates, the reference moves this share of the way to the
/// policy.
struct ReferenceSync {
  int64_t steps = 0;  // 0 is never
  double mixup_alpha = 0.6;

  static ReferenceSync read(const Fields& fields);
};

/// The model that a policy is held near. For answers that are known beforehand it is a cache of
/// log-probabilities, and takes no memory of a model. Otherwise it is a copy of the weights that
/// train, which change places with the policy's for a pass.
class ReferenceModel {
 public:
  /// `for_any_answer` is for a method that writes its own.
  ReferenceModel(nn::Decoder& policy, ReferenceSource source, ReferenceSync sync,
                 bool for_any_answer);

  /// Caches the exchanges that `each` passes on, as far as they are not cached yet.
  void prepare(const std::function<void(const std::function<void(CompletionGroups)>&)>& each,
               const RunPlan& agenda);
  [[nodiscard]] bool syncs_after(int64_t updates_done) const {
    return sync_.steps > 0 && updates_done % sync_.steps == 0;
  }
  /// Comes after each update.
  void sync_with_policy(int64_t updates_done);
  /// fp32 [tokens] on the policy's device.
  [[nodiscard]] Tensor log_probs(CompletionGroups exchanges, const ExecutionOptions& execution,
                                 double temperature = 1);

  void add_to_signature(RunSignature& identity) const;
  void save(store::FolderContents& checkpoint) const;
  void restore(const store::Path& folder);

 private:
  [[nodiscard]] bool cached() const { return !for_sampled_completions_ && sync_.steps == 0; }
  [[nodiscard]] uint64_t key_of(const data::CompletionGroup& exchange, data::TokenSpan answer,
                                const ExecutionOptions& execution) const;
  [[nodiscard]] std::shared_ptr<const nn::Decoder> open();
  [[nodiscard]] Tensor with_copy(CompletionGroups exchanges, const ScoringOptions& options);

  [[nodiscard]] std::vector<models::WeightBinding> bind_copy() const;
  /// Scores and caches answers.
  void fill(CompletionGroups lacking, const RunPlan& agenda);

  nn::Decoder& policy_;
  ReferenceSource source_;
  ReferenceSync sync_;
  bool for_sampled_completions_;
  std::shared_ptr<const nn::Decoder> separate_;  // while it is loaded
  uint64_t fingerprint_;
  std::vector<ops::MasterWeight> copy_;  // one for each group that trains, or none

  LogProbCache cache_;
};

}  // namespace burnish::objectives
