#include "burnish/data/prompt_dataset.h"

#include <algorithm>
#include <set>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/data/model_limits.h"

namespace burnish::data {

PromptDataset::PromptDataset(PromptExamples examples, int64_t max_length)
    : examples_(std::move(examples)), max_length_(max_length) {
  const auto& offsets = examples_.offsets;
  const int64_t count = summary_.examples = std::ssize(examples_.locations);
  expect(num_completions() >= 0 && std::ssize(offsets) == count * (1 + num_completions()) + 1 &&
             offsets.front() == 0 && offsets.back() == std::ssize(examples_.tokens) &&
             std::ranges::is_sorted(offsets) &&
             (!has_labels() || std::ssize(examples_.desirable) == count),
         "Prompts: {} offsets and {} labels do not lay out {} examples with {} answers each",
         offsets.size(), examples_.desirable.size(), count, num_completions());
  require_max_length(max_length);
  require(count > 0, "The data set has no rows. Check its path and split.");

  for (int64_t example = 0; example < count; ++example) {
    if (const std::string fault = drop_reason(example); !fault.empty()) {
      summary_.drop([&] { return formatted("{}: {}", location_of(example), fault); });
    } else {
      kept_.push_back(example);
    }
  }
  if (kept_.empty()) {
    reject("None of the {} rows can be used. {}.", count, summary_.first_dropped.front());
  }
  summarize();
}

void PromptDataset::summarize() {
  summary_.truncated = summary_.tokens = summary_.targets = summary_.longest = 0;
  for (const int64_t example : kept_) {
    const CompletionGroup row = completion_group_of(example, 0);
    bool truncated = false;
    for (int64_t answer = 0; answer < num_completions(); ++answer) {
      truncated |= row.completions[answer].size() < segment(example, 1 + answer).size();
    }
    summary_.truncated += truncated ? 1 : 0;
    summary_.tokens += num_completions() > 0 ? row.tokens() : std::ssize(row.prompt);
    summary_.targets += row.targets();
    summary_.longest = std::max(summary_.longest, row.longest());
  }
}

std::string PromptDataset::location_of_longest() const {
  return location_of(std::ranges::max(
      kept_, {}, [&](int64_t example) { return completion_group_of(example, 0).longest(); }));
}

std::string PromptDataset::drop_reason(int64_t example) const {
  const int64_t prompt = std::ssize(segment(example, 0));
  if (prompt == 0) return "the prompt is empty. Give it one";
  if (max_length_ > 0 && prompt >= max_length_) {
    return formatted(
        "the prompt has {} tokens, which leaves no room for an answer within {}. Shorten it, or "
        "raise max_length",
        prompt, max_length_);
  }
  const CompletionGroup row = completion_group_of(example, 0);
  if (std::ranges::any_of(row.completions, &TokenSpan::empty))
    return "an answer is empty. Fill it in";
  if (num_completions() != 2 || !std::ranges::equal(row.completions[0], row.completions[1]))
    return {};
  if (std::ranges::equal(segment(example, 1), segment(example, 2))) {
    return "the chosen and rejected answers are identical. Mend or remove the row";
  }
  return formatted(
      "the chosen and rejected answers are identical once cut to {} tokens. Raise max_length",
      max_length_);
}

TokenSpan PromptDataset::segment(int64_t example, int64_t index) const {
  const int64_t* offset = &examples_.offsets.at(example * (1 + num_completions()) + index);
  return std::span(examples_.tokens).subspan(offset[0], offset[1] - offset[0]);
}

TokenSpan PromptDataset::truncate(TokenSpan prompt, TokenSpan answer) const {
  if (max_length_ == 0) return answer;
  return answer.first(std::min(std::ssize(answer), max_length_ - std::ssize(prompt)));
}

CompletionGroup PromptDataset::completion_group_of(int64_t example, int64_t row) const {
  CompletionGroup exchange{.prompt = segment(example, 0),
                           .index = row,
                           .images = examples_.image_store->images_of(example)};
  for (int64_t answer = 0; answer < num_completions(); ++answer) {
    exchange.completions.push_back(truncate(exchange.prompt, segment(example, 1 + answer)));
  }
  return exchange;
}

CompletionGroup PromptDataset::mismatched(int64_t row, int64_t other) const {
  return {prompt(row),
          {truncate(prompt(row), segment(example(other), 1))},
          row,
          num_completions(),
          images(row)};
}

std::string PromptDataset::location_of(int64_t example) const {
  return format_location(examples_.locations.at(example));
}

PromptDataset PromptDataset::select(std::span<const int64_t> examples) const {
  const std::set<int64_t> wanted(examples.begin(), examples.end());
  PromptDataset part = *this;
  std::erase_if(part.kept_, [&](int64_t example) { return !wanted.contains(example); });
  if (part.kept_.empty()) {
    reject("None of the {} rows from {} on can be used. Mend or remove their source.",
           wanted.size(), wanted.empty() ? "there" : location_of(*wanted.begin()));
  }
  part.summary_.examples -= size() - part.size();
  part.summarize();
  return part;
}

DatasetStatistics PromptDataset::statistics() const {
  DatasetStatistics survey;
  for (int64_t example = 0; example < std::ssize(examples_.locations); ++example) {
    const TokenSpan prompt = segment(example, 0);
    const TokenSpan last = segment(example, num_completions());
    size_t longest = 0;
    for (int64_t i = 1; i <= num_completions(); ++i)
      longest = std::max(longest, segment(example, i).size());
    survey.add(examples_.locations[example], {prompt.data(), last.data() + last.size()},
               std::ssize(prompt), static_cast<int64_t>(prompt.size() + longest),
               examples_.image_store->images_of(example));
  }
  survey.finish();
  return survey;
}

uint64_t PromptDataset::fingerprint() const {
  Hash hash;
  for (int64_t row = 0; row < size(); ++row) {
    const CompletionGroup all = completion_group(row);
    hash = all.hash_prompt(hash);
    for (const TokenSpan answer : all.completions) hash.add_all(answer);
    if (has_labels()) hash.add(desirable(row) ? 1 : 0);
  }
  return hash.value();
}

void PromptDataset::check_model_limits(int64_t vocab_size,
                                       std::optional<int64_t> max_positions) const {
  for (int64_t row = 0; row < size(); ++row) {
    const int64_t length = completion_group(row).longest();
    if (max_positions && length > *max_positions) {
      reject_length(location(row), length, *max_positions);
    }
    for (int64_t index = 0; index <= num_completions(); ++index) {
      const auto [least, most] = std::ranges::minmax(segment(example(row), index));
      if (least >= 0 && most < vocab_size) continue;
      reject_token_id(location(row), least < 0 ? least : most, vocab_size);
    }
  }
}

}  // namespace burnish::data
