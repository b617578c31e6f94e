#include "burnish/generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <unordered_set>
#include <vector>

#include "burnish/core/error.h"

namespace burnish::generate {
namespace {

struct Candidate {
  double mass;  // relative to the likeliest token's
  int32_t token;
};

double total_mass(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.mass;
  return total;
}

/// Keeps the fewest of the likeliest candidates that hold `share` of the mass.
void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_mass(candidates);
  // Tokens below this cannot add up to the part that is cut, so they need no sorting.
  const double negligible =
      std::min((1 - share) * total / static_cast<double>(candidates.size()), 1.0);
  std::erase_if(candidates,
                [&](const Candidate& candidate) { return candidate.mass < negligible; });
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::mass);
  size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && (kept == 0 || sum < share * total); ++kept) {
    sum += candidates[kept].mass;
  }
  candidates.resize(kept);
}

}  // namespace

int32_t sample(std::span<float> logits, std::span<const int32_t> history, const Sampling& sampling,
               double draw) {
  if (sampling.repetition_penalty != 1) {
    const auto penalty = static_cast<float>(sampling.repetition_penalty);
    for (const int32_t token : std::unordered_set(history.begin(), history.end())) {
      logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
    }
  }
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best) || std::ranges::any_of(logits, [](float x) { return std::isnan(x); })) {
    throw RunError("The model gave logits that are not finite. Its weights are probably damaged.");
  }
  if (sampling.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  float least = -INFINITY;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits)) {
    std::vector<float> top(sampling.top_k);
    std::ranges::partial_sort_copy(logits, top, std::greater{});
    least = top.back();
  }
  std::vector<Candidate> candidates;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < least) continue;
    candidates.push_back({std::exp((logits[token] - *best) / sampling.temperature), token});
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p);
  std::erase_if(candidates,
                [&](const Candidate& candidate) { return candidate.mass < sampling.min_p; });

  double left = draw * total_mass(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.mass;
    if (left < 0) return candidate.token;
  }
  return static_cast<int32_t>(best - logits.begin());
}

}  // namespace burnish::generate
