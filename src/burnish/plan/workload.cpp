#include "burnish/plan/workload.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace burnish::plan {
namespace {

constexpr std::array kSummed{&Work::documents,     &Work::tokens,  &Work::targets,    &Work::pairs,
                             &Work::prompt_tokens, &Work::patches, &Work::patch_pairs};

}  // namespace

void Work::add_document(int64_t prompt, const std::vector<int64_t>& answers) {
  const auto start = static_cast<double>(prompt);
  double length = start;
  pairs += start * start / 2;
  for (const int64_t answer : answers) {
    const auto own = static_cast<double>(answer);
    length += own;
    pairs += own * (start + own / 2);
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

Work Work::scaled(double share) const {
  Work scaled = share > 0 ? *this : Work{};
  for (const auto member : kSummed) scaled.*member *= share;
  return scaled;
}

WorkloadStats WorkloadStats::of(Workload demand, data::Sampler sampler, int64_t steps) {
  constexpr int64_t kMostRows = 32768;
  constexpr size_t kKept = 64;
  WorkloadStats load{std::move(demand), steps};
  load.distinct_steps = static_cast<double>(std::min(steps, sampler.steps_per_epoch()));
  int64_t step = 0;
  for (int64_t seen = 0; step < steps && seen < kMostRows; ++step) {
    Work update;
    const auto rows = sampler.indices(step);
    for (const int64_t row : rows) update += load.workload.work_of(row);
    for (const auto member : {&Work::documents, &Work::tokens, &Work::targets, &Work::pairs})
      update.*member *= load.workload.trained_fraction;
    seen += std::ssize(rows);
    load.rows_per_step = std::max(load.rows_per_step, std::ssize(rows));
    if (load.sampled.size() < kKept) load.sampled.push_back(update);
    if (update.tokens + update.patches > load.heaviest.tokens + load.heaviest.patches) {
      update.longest = std::max(update.longest, load.heaviest.longest);
      load.heaviest = update;
    }
    load.heaviest.longest = std::max(load.heaviest.longest, update.longest);
  }
  if (step == steps) return load;
  Work& most = load.heaviest;
  // One that was not looked at may have the longest document besides.
  const auto longest = static_cast<double>(load.workload.longest_document);
  const double bound = load.workload.longest_row > 0
                           ? 1.0 * load.workload.longest_row * load.rows_per_step
                           : INFINITY;
  const double share = std::clamp(bound / most.tokens, 1.0, 1 + longest / most.tokens);
  for (double* sum : {&most.tokens, &most.targets, &most.patches}) *sum *= share;
  most.longest = std::max(most.longest, longest);
  return load;
}

Work WorkloadStats::mean() const {
  Work sum;
  for (const Work& update : sampled) sum += update;
  return sum.scaled(1 / static_cast<double>(sampled.size()));
}

}  // namespace burnish::plan
