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
  int64_t answers = 0;
  std::vector<bool> desirable;  // one for each example, or empty
  std::string place_prefix = "row ";
  std::vector<int64_t> places;
  std::vector<std::pair<std::string, int64_t>> files;              // as in a Naming
  std::shared_ptr<Gallery> gallery = std::make_shared<Gallery>();  // of the prompts
};

/// The rows of the methods that score answers to prompts. Examples that could teach nothing are
/// dropped, and answers are cut so that none passes `max_length` with its prompt.
class Prompts {
 public:
  explicit Prompts(PromptExamples examples, int64_t max_length = 0);

  [[nodiscard]] int64_t size() const { return std::ssize(kept_); }
  [[nodiscard]] int64_t answers() const { return examples_.answers; }
  [[nodiscard]] bool has_labels() const { return !examples_.desirable.empty(); }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }
  [[nodiscard]] uint64_t fingerprint() const;
  void require_fit(int64_t vocab_size, std::optional<int64_t> max_positions) const;

  /// Which of the examples a row is.
  [[nodiscard]] int64_t example(int64_t row) const { return kept_.at(row); }
  [[nodiscard]] std::string place(int64_t row) const { return place_of(example(row)); }
  [[nodiscard]] std::string place_of_longest() const;
  [[nodiscard]] bool desirable(int64_t row) const { return examples_.desirable.at(example(row)); }
  [[nodiscard]] TokenSpan prompt(int64_t row) const { return run(example(row), 0); }
  [[nodiscard]] Pictures pictures(int64_t row) const { return examples_.gallery->of(example(row)); }
  [[nodiscard]] Exchange exchange(int64_t row) const { return exchange_of(example(row), row); }
  /// A row's prompt with another row's first answer.
  [[nodiscard]] Exchange mismatched(int64_t row, int64_t other) const;

  /// The rows that are among these examples, which keep their numbers.
  [[nodiscard]] Prompts only(std::span<const int64_t> examples) const;
  /// Its rows are places.
  [[nodiscard]] Survey survey() const;
  [[nodiscard]] std::string name_place(int64_t place) const {
    return Naming{examples_.place_prefix, examples_.files}(place);
  }

 private:
  /// Counts the kept rows' tokens.
  void summarise();
  [[nodiscard]] TokenSpan run(int64_t example, int64_t index) const;
  [[nodiscard]] TokenSpan cut(TokenSpan prompt, TokenSpan answer) const;
  [[nodiscard]] Exchange exchange_of(int64_t example, int64_t row) const;
  [[nodiscard]] std::string place_of(int64_t example) const;
  [[nodiscard]] std::string fault_of(int64_t example) const;

  PromptExamples examples_;
  int64_t max_length_;
  std::vector<int64_t> kept_;
  DatasetSummary summary_;
};

}  // namespace burnish::data
