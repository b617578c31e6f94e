#include "burnish/data/prompts.h"

#include <algorithm>
#include <set>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/data/fit.h"

namespace burnish::data {

Prompts::Prompts(PromptExamples examples, int64_t max_length)
    : examples_(std::move(examples)), max_length_(max_length) {
  const auto& offsets = examples_.offsets;
  const int64_t count = summary_.examples = std::ssize(examples_.places);
  expect(answers() >= 0 && std::ssize(offsets) == count * (1 + answers()) + 1 &&
             offsets.front() == 0 && offsets.back() == std::ssize(examples_.tokens) &&
             std::ranges::is_sorted(offsets) &&
             (!has_labels() || std::ssize(examples_.desirable) == count),
         "Prompts: {} offsets and {} labels do not lay out {} examples with {} answers each",
         offsets.size(), examples_.desirable.size(), count, answers());
  require_max_length(max_length);
  require(count > 0, "The data set has no rows. Check its path and split.");

  for (int64_t example = 0; example < count; ++example) {
    if (const std::string fault = fault_of(example); !fault.empty()) {
      summary_.drop([&] { return formatted("{}: {}", place_of(example), fault); });
    } else {
      kept_.push_back(example);
    }
  }
  if (kept_.empty()) {
    refuse("None of the {} rows can be used. {}.", count, summary_.first_dropped.front());
  }
  summarise();
}

void Prompts::summarise() {
  summary_.truncated = summary_.tokens = summary_.targets = summary_.longest = 0;
  for (const int64_t example : kept_) {
    const Exchange row = exchange_of(example, 0);
    bool truncated = false;
    for (int64_t answer = 0; answer < answers(); ++answer) {
      truncated |= row.answers[answer].size() < run(example, 1 + answer).size();
    }
    summary_.truncated += truncated ? 1 : 0;
    summary_.tokens += answers() > 0 ? row.tokens() : std::ssize(row.prompt);
    summary_.targets += row.targets();
    summary_.longest = std::max(summary_.longest, row.longest());
  }
}

std::string Prompts::place_of_longest() const {
  return place_of(std::ranges::max(
      kept_, {}, [&](int64_t example) { return exchange_of(example, 0).longest(); }));
}

std::string Prompts::fault_of(int64_t example) const {
  const int64_t prompt = std::ssize(run(example, 0));
  if (prompt == 0) return "the prompt is empty. Give it one";
  if (max_length_ > 0 && prompt >= max_length_) {
    return formatted(
        "the prompt has {} tokens, which leaves no room for an answer within {}. Shorten it, or "
        "raise max_length",
        prompt, max_length_);
  }
  const Exchange row = exchange_of(example, 0);
  if (std::ranges::any_of(row.answers, &TokenSpan::empty)) return "an answer is empty. Fill it in";
  if (answers() != 2 || !std::ranges::equal(row.answers[0], row.answers[1])) return {};
  if (std::ranges::equal(run(example, 1), run(example, 2))) {
    return "the chosen and rejected answers are identical. Mend or remove the row";
  }
  return formatted(
      "the chosen and rejected answers are identical once cut to {} tokens. Raise max_length",
      max_length_);
}

TokenSpan Prompts::run(int64_t example, int64_t index) const {
  const int64_t* offset = &examples_.offsets.at(example * (1 + answers()) + index);
  return std::span(examples_.tokens).subspan(offset[0], offset[1] - offset[0]);
}

TokenSpan Prompts::cut(TokenSpan prompt, TokenSpan answer) const {
  if (max_length_ == 0) return answer;
  return answer.first(std::min(std::ssize(answer), max_length_ - std::ssize(prompt)));
}

Exchange Prompts::exchange_of(int64_t example, int64_t row) const {
  Exchange exchange{
      .prompt = run(example, 0), .row = row, .pictures = examples_.gallery->of(example)};
  for (int64_t answer = 0; answer < answers(); ++answer) {
    exchange.answers.push_back(cut(exchange.prompt, run(example, 1 + answer)));
  }
  return exchange;
}

Exchange Prompts::mismatched(int64_t row, int64_t other) const {
  return {prompt(row), {cut(prompt(row), run(example(other), 1))}, row, answers(), pictures(row)};
}

std::string Prompts::place_of(int64_t example) const {
  return name_place(examples_.places.at(example));
}

Prompts Prompts::only(std::span<const int64_t> examples) const {
  const std::set<int64_t> wanted(examples.begin(), examples.end());
  Prompts part = *this;
  std::erase_if(part.kept_, [&](int64_t example) { return !wanted.contains(example); });
  if (part.kept_.empty()) {
    refuse("None of the {} rows from {} on can be used. Mend or remove their source.",
           wanted.size(), wanted.empty() ? "there" : place_of(*wanted.begin()));
  }
  part.summary_.examples -= size() - part.size();
  part.summarise();
  return part;
}

Survey Prompts::survey() const {
  Survey survey;
  for (int64_t example = 0; example < std::ssize(examples_.places); ++example) {
    const TokenSpan prompt = run(example, 0);
    const TokenSpan last = run(example, answers());
    size_t longest = 0;
    for (int64_t i = 1; i <= answers(); ++i) longest = std::max(longest, run(example, i).size());
    survey.add(examples_.places[example], {prompt.data(), last.data() + last.size()},
               std::ssize(prompt), static_cast<int64_t>(prompt.size() + longest),
               examples_.gallery->of(example));
  }
  survey.finish();
  return survey;
}

uint64_t Prompts::fingerprint() const {
  Hash hash;
  for (int64_t row = 0; row < size(); ++row) {
    const Exchange all = exchange(row);
    hash = all.with_prompt(hash);
    for (const TokenSpan answer : all.answers) hash.add_all(answer);
    if (has_labels()) hash.add(desirable(row) ? 1 : 0);
  }
  return hash.value();
}

void Prompts::require_fit(int64_t vocab_size, std::optional<int64_t> max_positions) const {
  for (int64_t row = 0; row < size(); ++row) {
    const int64_t length = exchange(row).longest();
    if (max_positions && length > *max_positions) {
      refuse_length(place(row), length, *max_positions);
    }
    for (int64_t index = 0; index <= answers(); ++index) {
      const auto [least, most] = std::ranges::minmax(run(example(row), index));
      if (least >= 0 && most < vocab_size) continue;
      refuse_id(place(row), least < 0 ? least : most, vocab_size);
    }
  }
}

}  // namespace burnish::data
