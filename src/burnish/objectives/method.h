#pragma once

#include <memory>
#include <string>

#include "burnish/data/prompt_dataset.h"
#include "burnish/generate/generate.h"
#include "burnish/objectives/reference_model.h"

namespace burnish::objectives {

/// Completions that a method has written. A prompt's are adjacent.
struct Samples {
  std::vector<int64_t> examples;  // of each completion's prompt
  std::vector<generate::Tokens> completions;
  int64_t global_step = 0;
  bool training = true;
};

/// For each reward function, each completion's reward, or NaN for none.
using Rewards = std::vector<std::vector<double>>;

/// What a method needs besides the model and the data. All of it must outlive the method.
struct MethodResources {
  ReferenceSource reference;
  const nn::Decoder* teacher = nullptr;
  std::function<Rewards(const Samples&)> on_samples;         // GRPO needs it, and GKD tells it
  std::function<bool(const generate::Tokens&)> should_stop;  // ends a completion early
};

/// A way to train on answers to prompts, with its options and its reference.
class Method {
 public:
  /// `name` is dpo, kto, grpo or gkd, and `options` is JSON with TRL's names.
  Method(const std::string& name, const std::string& options, nn::Decoder& model,
         MethodResources parts);
  /// Refuses what the constructor would refuse of these two.
  static void check(const std::string& name, const std::string& options);

  /// What such a method would ask of the machine. The model and the data must outlive the result.
  static plan::Workload workload(const std::string& name, const std::string& options,
                                 const nn::DecoderSpec& model, const data::PromptDataset& data);
  [[nodiscard]] plan::Workload workload(const data::PromptDataset& data) const;

  /// The data and this method must outlive the result.
  [[nodiscard]] std::unique_ptr<Objective> make_objective(const data::PromptDataset& data) {
    return make_(*this, data);
  }

  [[nodiscard]] const nn::Decoder& model() const { return model_; }
  [[nodiscard]] const MethodResources& resources() const { return resources_; }
  /// Null if the method needs none.
  [[nodiscard]] ReferenceModel* reference() const { return reference_.get(); }
  /// The seed for a pass, unless dropout is disabled.
  [[nodiscard]] std::optional<uint64_t> dropout_seed(const StepInput& update) const;
  void add_to_signature(RunSignature& identity) const;

  /// What each method's own file gives, once it has read its options.
  struct Spec {
    enum ReferenceUse : uint8_t { kNoReference, kFixedCompletions, kSampledCompletions };
    std::function<std::unique_ptr<Objective>(Method&, const data::PromptDataset&)> make;
    /// Without the reference's part in it.
    std::function<plan::Workload(const nn::DecoderSpec&, const data::PromptDataset&)> workload;
    ReferenceUse reference_use = kNoReference;
    ReferenceSync sync;
    bool disable_dropout = true;
  };

 private:
  std::string name_;
  Fields options_;
  nn::Decoder& model_;
  MethodResources resources_;
  std::function<std::unique_ptr<Objective>(Method&, const data::PromptDataset&)> make_;
  std::unique_ptr<ReferenceModel> reference_;
  bool disable_dropout_ = true;
};

Method::Spec dpo_spec(const Fields& options);
Method::Spec kto_spec(const Fields& options);
Method::Spec grpo_spec(const Fields& options);
Method::Spec gkd_spec(const Fields& options);

/// What the methods' objectives share.
class PromptObjective : public Objective {
 public:
  [[nodiscard]] int64_t size() const override { return data_.size(); }
  [[nodiscard]] plan::Workload workload() const override { return method_.workload(data_); }
  [[nodiscard]] plan::LongestExample longest_example() const override;
  [[nodiscard]] uint64_t fingerprint() const override { return data_.fingerprint(); }
  [[nodiscard]] int64_t max_patches() const override { return max_patches_; }
  void add_to_signature(RunSignature& identity) const override {
    method_.add_to_signature(identity);
  }
  void after_step(int64_t updates_done) override;
  [[nodiscard]] bool changes_state_after(int64_t updates_done) const override;
  void save(store::FolderContents& checkpoint) const override;
  void restore(const store::Path& folder, bool has_same_data) override;

 protected:
  /// Each of the data's rows must have so many answers.
  PromptObjective(Method& method, const data::PromptDataset& data, int64_t answers);

  [[nodiscard]] const nn::Decoder& model() const { return method_.model(); }

  [[nodiscard]] std::vector<data::CompletionGroup> groups_at(std::span<const int64_t> rows) const;
  /// The counts, with the exchanges' rows as the suspects.
  [[nodiscard]] StepResult result_for(CompletionGroups exchanges) const;
  /// Refuses a mesh, or rows, on which the method cannot generate.
  void require_generation_support(const char* name) const;
  /// Has `writer` complete each row's prompt `times` times, and calls on_samples. The ranks share
  /// the writing, and each gets all completions.
  [[nodiscard]] std::pair<std::vector<generate::Completion>, Rewards> sample_completions(
      const nn::Decoder& writer, const StepInput& update, bool training, int64_t times,
      generate::GenerateOptions options) const;

  Method& method_;
  const data::PromptDataset& data_;
  int64_t max_patches_ = 0;
};

/// The sampling options, stop tokens and seed of a method that writes.
generate::GenerateOptions read_generation_options(const Fields& options, double temperature);

}  // namespace burnish::objectives
