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
         "PromptDataset: {} offsets and {} labels are inconsistent with {} examples of {} "
         "completions each",
         offsets.size(), examples_.desirable.size(), count, num_completions());
  require_max_length(max_length);
  require(count > 0, "The dataset has no rows. Check its path and split.");

  for (int64_t example = 0; example < count; ++example) {
    if (const std::string reason = drop_reason(example); !reason.empty()) {
      summary_.drop([&] { return formatted("{}: {}", location_of(example), reason); });
    } else {
      kept_.push_back(example);
    }
  }
  if (kept_.empty()) {
    reject("None of the {} examples can be used. {}.", count, summary_.first_dropped.front());
  }
  summarize();
}

void PromptDataset::summarize() {
  summary_.truncated = summary_.tokens = summary_.targets = summary_.longest = 0;
  for (const int64_t example : kept_) {
    const CompletionGroup group = completion_group_of(example, 0);
    bool truncated = false;
    for (int64_t completion = 0; completion < num_completions(); ++completion) {
      truncated |= group.completions[completion].size() < segment(example, 1 + completion).size();
    }
    summary_.truncated += truncated ? 1 : 0;
    summary_.tokens += num_completions() > 0 ? group.tokens() : std::ssize(group.prompt);
    summary_.targets += group.targets();
    summary_.longest = std::max(summary_.longest, group.longest());
  }
}

std::string PromptDataset::location_of_longest() const {
  return location_of(std::ranges::max(
      kept_, {}, [&](int64_t example) { return completion_group_of(example, 0).longest(); }));
}

std::string PromptDataset::drop_reason(int64_t example) const {
  const int64_t prompt = std::ssize(segment(example, 0));
  if (prompt == 0) return "the prompt is empty. Fill it in";
  if (max_length_ > 0 && prompt >= max_length_) {
    return formatted(
        "the prompt has {} tokens, which leaves no room for a completion within {}. Shorten it, or "
        "raise max_length",
        prompt, max_length_);
  }
  const CompletionGroup group = completion_group_of(example, 0);
  if (std::ranges::any_of(group.completions, &TokenSpan::empty))
    return "a completion is empty. Fill it in";
  if (num_completions() != 2 || !std::ranges::equal(group.completions[0], group.completions[1]))
    return {};
  if (std::ranges::equal(segment(example, 1), segment(example, 2))) {
    return "the chosen and rejected completions are identical. Fix or remove the row";
  }
  return formatted(
      "the chosen and rejected completions are identical after truncation to {} tokens. Raise "
      "max_length",
      max_length_);
}

TokenSpan PromptDataset::segment(int64_t example, int64_t part) const {
  const int64_t* offset = &examples_.offsets.at(example * (1 + num_completions()) + part);
  return std::span(examples_.tokens).subspan(offset[0], offset[1] - offset[0]);
}

TokenSpan PromptDataset::truncate(TokenSpan prompt, TokenSpan completion) const {
  if (max_length_ == 0) return completion;
  return completion.first(std::min(std::ssize(completion), max_length_ - std::ssize(prompt)));
}

CompletionGroup PromptDataset::completion_group_of(int64_t example, int64_t index) const {
  CompletionGroup group{.prompt = segment(example, 0),
                        .index = index,
                        .images = examples_.image_store->images_of(example)};
  for (int64_t completion = 0; completion < num_completions(); ++completion) {
    group.completions.push_back(truncate(group.prompt, segment(example, 1 + completion)));
  }
  return group;
}

CompletionGroup PromptDataset::mismatched(int64_t index, int64_t other) const {
  return {prompt(index),
          {truncate(prompt(index), segment(example(other), 1))},
          index,
          num_completions(),
          images(index)};
}

std::string PromptDataset::location_of(int64_t example) const {
  return format_location(examples_.locations.at(example));
}

PromptDataset PromptDataset::select(std::span<const int64_t> examples) const {
  const std::set<int64_t> wanted(examples.begin(), examples.end());
  PromptDataset part = *this;
  std::erase_if(part.kept_, [&](int64_t example) { return !wanted.contains(example); });
  if (part.kept_.empty()) {
    reject("None of the {} examples from {} on can be used. Fix or remove their source.",
           wanted.size(), wanted.empty() ? "there" : location_of(*wanted.begin()));
  }
  part.summary_.examples -= size() - part.size();
  part.summarize();
  return part;
}

DatasetStatistics PromptDataset::statistics() const {
  DatasetStatistics result;
  for (int64_t example = 0; example < std::ssize(examples_.locations); ++example) {
    const TokenSpan prompt = segment(example, 0);
    const TokenSpan last = segment(example, num_completions());
    size_t longest = 0;
    for (int64_t i = 1; i <= num_completions(); ++i)
      longest = std::max(longest, segment(example, i).size());
    result.add(examples_.locations[example], {prompt.data(), last.data() + last.size()},
               std::ssize(prompt), static_cast<int64_t>(prompt.size() + longest),
               examples_.image_store->images_of(example));
  }
  result.finish();
  return result;
}

uint64_t PromptDataset::fingerprint() const {
  Hash hash;
  for (int64_t index = 0; index < size(); ++index) {
    const CompletionGroup group = completion_group(index);
    hash = group.hash_prompt(hash);
    for (const TokenSpan completion : group.completions) hash.add_all(completion);
    if (has_labels()) hash.add(desirable(index) ? 1 : 0);
  }
  return hash.value();
}

void PromptDataset::check_model_limits(int64_t vocab_size,
                                       std::optional<int64_t> max_positions) const {
  for (int64_t index = 0; index < size(); ++index) {
    const int64_t length = completion_group(index).longest();
    if (max_positions && length > *max_positions) {
      reject_length(location(index), length, *max_positions);
    }
    for (int64_t part = 0; part <= num_completions(); ++part) {
      const auto [min_id, max_id] = std::ranges::minmax(segment(example(index), part));
      if (min_id >= 0 && max_id < vocab_size) continue;
      reject_token_id(location(index), min_id < 0 ? min_id : max_id, vocab_size);
    }
  }
}

}  // namespace burnish::data
