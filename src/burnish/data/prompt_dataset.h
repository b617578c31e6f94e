#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "burnish/data/dataset.h"

namespace burnish::data {

/// Tokenized examples, each a prompt followed by `num_completions` completions.
struct PromptExamples {
  std::vector<int32_t> tokens;
  std::vector<int64_t> offsets{0};  // of each prompt and each of its completions, in order
  int64_t num_completions = 0;
  std::vector<bool> desirable;  // KTO's labels: one per example, or empty
  std::string location_prefix = "row ";
  std::vector<int64_t> locations;
  /// As in LocationFormatter.
  std::vector<std::pair<std::string, int64_t>> files;
  std::shared_ptr<ImageStore> image_store = std::make_shared<ImageStore>();  // of the prompts
};

/// The dataset of DPO, KTO, GRPO and GKD. Examples with no training signal are dropped, and
/// completions are truncated so that prompt plus completion fits in `max_length`.
///
/// An `index` counts the kept examples. An `example` is a position in the original PromptExamples.
class PromptDataset {
 public:
  explicit PromptDataset(PromptExamples examples, int64_t max_length = 0);

  [[nodiscard]] int64_t size() const { return std::ssize(kept_); }
  [[nodiscard]] int64_t num_completions() const { return examples_.num_completions; }
  [[nodiscard]] bool has_labels() const { return !examples_.desirable.empty(); }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }
  [[nodiscard]] uint64_t fingerprint() const;
  void check_model_limits(int64_t vocab_size, std::optional<int64_t> max_positions) const;

  [[nodiscard]] int64_t example(int64_t index) const { return kept_.at(index); }
  [[nodiscard]] std::string location(int64_t index) const { return location_of(example(index)); }
  [[nodiscard]] std::string location_of_longest() const;
  [[nodiscard]] bool desirable(int64_t index) const {
    return examples_.desirable.at(example(index));
  }
  [[nodiscard]] TokenSpan prompt(int64_t index) const { return segment(example(index), 0); }
  [[nodiscard]] Images images(int64_t index) const {
    return examples_.image_store->images_of(example(index));
  }
  [[nodiscard]] CompletionGroup completion_group(int64_t index) const {
    return completion_group_of(example(index), index);
  }
  /// One example's prompt with another's first completion, for KTO's KL estimate.
  [[nodiscard]] CompletionGroup mismatched(int64_t index, int64_t other) const;

  /// The kept examples that are among `examples`. They keep their example numbers.
  [[nodiscard]] PromptDataset select(std::span<const int64_t> examples) const;
  /// The example ids in the result are locations.
  [[nodiscard]] DatasetStatistics statistics() const;
  [[nodiscard]] std::string format_location(int64_t location) const {
    return LocationFormatter{examples_.location_prefix, examples_.files}(location);
  }

 private:
  /// Recomputes the token counts over the kept examples.
  void summarize();
  [[nodiscard]] TokenSpan segment(int64_t example, int64_t part) const;
  [[nodiscard]] TokenSpan truncate(TokenSpan prompt, TokenSpan completion) const;
  [[nodiscard]] CompletionGroup completion_group_of(int64_t example, int64_t index) const;
  [[nodiscard]] std::string location_of(int64_t example) const;
  [[nodiscard]] std::string drop_reason(int64_t example) const;

  PromptExamples examples_;
  int64_t max_length_;
  std::vector<int64_t> kept_;
  DatasetSummary summary_;
};

}  // namespace burnish::data
