#pragma once

#include <memory>
#include <string>

#include "burnish/data/prompts.h"
#include "burnish/generate/generate.h"
#include "burnish/objectives/reference.h"

namespace burnish::objectives {

/// Completions that a method has written. A prompt's are adjacent.
struct Samples {
  std::vector<int64_t> examples;  // of each completion's prompt
  std::vector<generate::Tokens> completions;
  int64_t updates_done = 0;
  bool training = true;
};

/// For each reward function, each completion's reward, or NaN for none.
using Rewards = std::vector<std::vector<double>>;

/// What a method needs besides the model and the data. All of it must outlive the method.
struct MethodParts {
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
         MethodParts parts);
  /// Refuses what the constructor would refuse of these two.
  static void check(const std::string& name, const std::string& options);

  /// What such a method would ask of the machine. The model and the data must outlive the result.
  static plan::Demand demand(const std::string& name, const std::string& options,
                             const nn::DecoderSpec& model, const data::Prompts& data);
  [[nodiscard]] plan::Demand demand(const data::Prompts& data) const;

  /// The data and this method must outlive the result.
  [[nodiscard]] std::unique_ptr<Objective> over(const data::Prompts& data) {
    return make_(*this, data);
  }

  [[nodiscard]] const nn::Decoder& model() const { return model_; }
  [[nodiscard]] const MethodParts& parts() const { return parts_; }
  /// Null if the method needs none.
  [[nodiscard]] Reference* reference() const { return reference_.get(); }
  /// The seed for a pass, unless dropout is disabled.
  [[nodiscard]] std::optional<uint64_t> noise(const Update& update) const;
  void identify(RunIdentity& identity) const;

  /// What each method's own file gives, once it has read its options.
  struct Recipe {
    enum Need : uint8_t { kNoReference, kForKnownAnswers, kForAnyAnswer };
    std::function<std::unique_ptr<Objective>(Method&, const data::Prompts&)> make;
    /// Without the reference's part in it.
    std::function<plan::Demand(const nn::DecoderSpec&, const data::Prompts&)> demand;
    Need need = kNoReference;
    ReferenceSync sync;
    bool disable_dropout = true;
  };

 private:
  std::string name_;
  Fields options_;
  nn::Decoder& model_;
  MethodParts parts_;
  std::function<std::unique_ptr<Objective>(Method&, const data::Prompts&)> make_;
  std::unique_ptr<Reference> reference_;
  bool disable_dropout_ = true;
};

Method::Recipe dpo_recipe(const Fields& options);
Method::Recipe kto_recipe(const Fields& options);
Method::Recipe grpo_recipe(const Fields& options);
Method::Recipe gkd_recipe(const Fields& options);

/// What the methods' objectives share.
class PromptObjective : public Objective {
 public:
  [[nodiscard]] int64_t rows() const override { return data_.size(); }
  [[nodiscard]] plan::Demand demand() const override { return method_.demand(data_); }
  [[nodiscard]] plan::LongestExample longest_example() const override;
  [[nodiscard]] uint64_t fingerprint() const override { return data_.fingerprint(); }
  [[nodiscard]] int64_t most_patches() const override { return most_patches_; }
  void identify(RunIdentity& identity) const override { method_.identify(identity); }
  void after_update(int64_t updates_done) override;
  [[nodiscard]] bool turns_after(int64_t updates_done) const override;
  void save(store::Contents& checkpoint) const override;
  void restore(const store::Path& folder, bool has_same_data) override;

 protected:
  /// Each of the data's rows must have so many answers.
  PromptObjective(Method& method, const data::Prompts& data, int64_t answers);

  [[nodiscard]] const nn::Decoder& model() const { return method_.model(); }

  [[nodiscard]] std::vector<data::Exchange> exchanges_of(std::span<const int64_t> rows) const;
  /// The counts, with the exchanges' rows as the suspects.
  [[nodiscard]] Outcome outcome_of(Exchanges exchanges) const;
  /// Refuses a mesh, or rows, on which the method cannot generate.
  void require_whole_passes(const char* name) const;
  /// Has `writer` complete each row's prompt `times` times, and calls on_samples. The ranks share
  /// the writing, and each gets all completions.
  [[nodiscard]] std::pair<std::vector<generate::Completion>, Rewards> write(
      const nn::Decoder& writer, const Update& update, bool training, int64_t times,
      generate::GenerateOptions options) const;

  Method& method_;
  const data::Prompts& data_;
  int64_t most_patches_ = 0;
};

/// The sampling options, stop tokens and seed of a method that writes.
generate::GenerateOptions read_writing(const Fields& options, double temperature);

}  // namespace burnish::objectives
