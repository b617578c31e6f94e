#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "burnish/data/dataset.h"

namespace burnish::data {

/// Tokenised examples, each a prompt followed by the same number of answers.
struct PromptExamples {
  std::vector<int32_t> tokens;
  std::vector<int64_t> offsets{0};  // of each prompt and answer in turn
  int64_t num_completions = 0;
  std::vector<bool> desirable;  // one for each example, or empty
  std::string location_prefix = "row ";
  std::vector<int64_t> locations;
  std::vector<std::pair<std::string, int64_t>> files;                        // as in a Naming
  std::shared_ptr<ImageStore> image_store = std::make_shared<ImageStore>();  // of the prompts
};

/// The rows of the methods that score answers to prompts. Examples that could teach nothing are
/// dropped, and answers are cut so that none passes `max_length` with its prompt.
class PromptDataset {
 public:
  explicit PromptDataset(PromptExamples examples, int64_t max_length = 0);

  [[nodiscard]] int64_t size() const { return std::ssize(kept_); }
  [[nodiscard]] int64_t num_completions() const { return examples_.num_completions; }
  [[nodiscard]] bool has_labels() const { return !examples_.desirable.empty(); }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }
  [[nodiscard]] uint64_t fingerprint() const;
  void check_model_limits(int64_t vocab_size, std::optional<int64_t> max_positions) const;

  /// Which of the examples a row is.
  [[nodiscard]] int64_t example(int64_t row) const { return kept_.at(row); }
  [[nodiscard]] std::string location(int64_t row) const { return location_of(example(row)); }
  [[nodiscard]] std::string location_of_longest() const;
  [[nodiscard]] bool desirable(int64_t row) const { return examples_.desirable.at(example(row)); }
  [[nodiscard]] TokenSpan prompt(int64_t row) const { return segment(example(row), 0); }
  [[nodiscard]] Images images(int64_t row) const {
    return examples_.image_store->images_of(example(row));
  }
  [[nodiscard]] CompletionGroup completion_group(int64_t row) const {
    return completion_group_of(example(row), row);
  }
  /// A row's prompt with another row's first answer.
  [[nodiscard]] CompletionGroup mismatched(int64_t row, int64_t other) const;

  /// The rows that are among these examples, which keep their numbers.
  [[nodiscard]] PromptDataset select(std::span<const int64_t> examples) const;
  /// Its rows are places.
  [[nodiscard]] DatasetStatistics statistics() const;
  [[nodiscard]] std::string format_location(int64_t place) const {
    return LocationFormatter{examples_.location_prefix, examples_.files}(place);
  }

 private:
  /// Counts the kept rows' tokens.
  void summarize();
  [[nodiscard]] TokenSpan segment(int64_t example, int64_t index) const;
  [[nodiscard]] TokenSpan truncate(TokenSpan prompt, TokenSpan answer) const;
  [[nodiscard]] CompletionGroup completion_group_of(int64_t example, int64_t row) const;
  [[nodiscard]] std::string location_of(int64_t example) const;
  [[nodiscard]] std::string drop_reason(int64_t example) const;

  PromptExamples examples_;
  int64_t max_length_;
  std::vector<int64_t> kept_;
  DatasetSummary summary_;
};

}  // namespace burnish::data
