#include "burnish/plan/workload.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace burnish::plan {
namespace {

constexpr std::array kSummed{&Work::documents,     &Work::tokens,  &Work::targets,    &Work::pairs,
                             &Work::prompt_tokens, &Work::patches, &Work::patch_pairs};

}  // namespace

void Work::add_document(int64_t prompt, const std::vector<int64_t>& completion_lengths) {
  const auto start = static_cast<double>(prompt);
  double length = start;
  pairs += start * start / 2;
  for (const int64_t completion : completion_lengths) {
    const auto size = static_cast<double>(completion);
    length += size;
    pairs += size * (start + size / 2);
  }
  documents += 1;
  tokens += length;
  longest = std::max(longest, length);
}

Work& Work::operator+=(const Work& other) {
  for (const auto member : kSummed) this->*member += other.*member;
  longest = std::max(longest, other.longest);
  return *this;
}

Work Work::scaled(double factor) const {
  Work scaled = factor > 0 ? *this : Work{};
  for (const auto member : kSummed) scaled.*member *= factor;
  return scaled;
}

WorkloadStats WorkloadStats::of(Workload workload, data::Sampler sampler, int64_t steps) {
  constexpr int64_t kMaxSampledRows = 32768;
  constexpr size_t kKept = 64;
  WorkloadStats stats{std::move(workload), steps};
  stats.distinct_steps = static_cast<double>(std::min(steps, sampler.steps_per_epoch()));
  int64_t step = 0;
  for (int64_t seen = 0; step < steps && seen < kMaxSampledRows; ++step) {
    Work step_work;
    const auto rows = sampler.indices(step);
    for (const int64_t row : rows) step_work += stats.workload.work_of(row);
    for (const auto member : {&Work::documents, &Work::tokens, &Work::targets, &Work::pairs})
      step_work.*member *= stats.workload.trained_fraction;
    seen += std::ssize(rows);
    stats.rows_per_step = std::max(stats.rows_per_step, std::ssize(rows));
    if (stats.sampled.size() < kKept) stats.sampled.push_back(step_work);
    if (step_work.tokens + step_work.patches > stats.heaviest.tokens + stats.heaviest.patches) {
      step_work.longest = std::max(step_work.longest, stats.heaviest.longest);
      stats.heaviest = step_work;
    }
    stats.heaviest.longest = std::max(stats.heaviest.longest, step_work.longest);
  }
  if (step == steps) return stats;
  Work& heaviest = stats.heaviest;
  // A step that was not sampled may also hold the longest document.
  const auto longest = static_cast<double>(stats.workload.longest_document);
  const double bound = stats.workload.longest_row > 0
                           ? 1.0 * stats.workload.longest_row * stats.rows_per_step
                           : INFINITY;
  const double factor = std::clamp(bound / heaviest.tokens, 1.0, 1 + longest / heaviest.tokens);
  for (double* sum : {&heaviest.tokens, &heaviest.targets, &heaviest.patches}) *sum *= factor;
  heaviest.longest = std::max(heaviest.longest, longest);
  return stats;
}

Work WorkloadStats::mean() const {
  Work sum;
  for (const Work& step_work : sampled) sum += step_work;
  return sum.scaled(1 / static_cast<double>(sampled.size()));
}

}  // namespace burnish::plan
