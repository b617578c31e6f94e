#include "burnish/generate/sampling.h"

#include <ATen/ops/_softmax.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/kernels/cpu/threads.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::generate {
namespace {

void penalise(const Tensor& logits, std::span<const SampleInput> draws, double penalty) {
  std::vector<int64_t> places;
  for (int64_t row = 0; row < std::ssize(draws); ++row) {
    for (const int32_t token : draws[row].history) {
      if (token < logits.size(1)) places.push_back(row * logits.size(1) + token);
    }
  }
  // A token that comes twice is given the same value twice.
  const Tensor index = ops::to_tensor(places, logits.device());
  const Tensor seen = logits.view(-1).index_select(0, index);
  logits.view(-1).index_copy_(0, index, (seen * penalty).where(seen.lt(0), seen / penalty));
}

/// The least probability that a token may have and still be picked.
float least_kept(std::span<const float> chances, const SamplingParams& sampling) {
  const bool counts = sampling.top_k > 0 && sampling.top_k < std::ssize(chances);
  if (!counts && sampling.top_p == 1 && sampling.min_p == 0) return 0;
  std::vector<float> likeliest(counts ? sampling.top_k : 1);
  std::ranges::partial_sort_copy(chances, likeliest, std::greater{});
  float least = counts ? likeliest.back() : 0;
  if (sampling.top_p < 1) {
    const double total = counts ? std::reduce(likeliest.begin(), likeliest.end(), 0.0) : 1;
    if (!counts) {
      // Tokens below this cannot add up to the part that is cut, so they need no sorting.
      const float negligible = std::min<float>(
          (1 - sampling.top_p) / static_cast<double>(chances.size()), likeliest.front());
      likeliest.clear();
      std::ranges::copy_if(chances, std::back_inserter(likeliest),
                           [&](float chance) { return chance >= negligible; });
      std::ranges::sort(likeliest, std::greater{});
    }
    double sum = 0;
    for (const float chance : likeliest) {
      least = chance;
      sum += chance;
      if (sum >= sampling.top_p * total) break;
    }
  }
  return std::max(least, static_cast<float>(sampling.min_p) * likeliest.front());
}

SampledToken pick_on_host(std::span<const float> chances, double uniform,
                          const SamplingParams& sampling) {
  if (std::isnan(chances[0])) return {0, NAN};  // and then all are
  // Blocks are summed in lanes, which the compiler turns into vectors.
  constexpr size_t kBlock = 256;
  constexpr size_t kLanes = 8;
  const float least =
      sampling.temperature == 0 ? std::ranges::max(chances) : least_kept(chances, sampling);
  const auto kept = [least](float chance) { return chance >= least ? chance : 0; };
  std::vector<double> ends;
  double total = 0;
  for (size_t first = 0; first < chances.size(); first += kBlock) {
    const auto block = chances.subspan(first, std::min(kBlock, chances.size() - first));
    std::array<float, kLanes> sums{};
    for (size_t i = 0; i < block.size(); ++i) sums[i % kLanes] += kept(block[i]);
    ends.push_back(total += std::reduce(sums.begin(), sums.end()));
  }
  // Greedy takes the first of the likeliest.
  double left = sampling.temperature == 0 ? 0 : uniform * total;
  const size_t block = std::ranges::upper_bound(ends, left) - ends.begin();
  if (block > 0) left -= ends[block - 1];
  size_t picked = 0;
  for (size_t i = block * kBlock; i < std::min((block + 1) * kBlock, chances.size()) && left >= 0;
       ++i) {
    if (kept(chances[i]) > 0) picked = i;
    left -= kept(chances[i]);
  }
  return {static_cast<int32_t>(picked), std::log(chances[picked])};
}

/// The same rules in ATen. Returns fp32 [rows, 2]: the token, and its log-probability.
Tensor pick_on_device(const Tensor& chances, std::span<const SampleInput> draws,
                      const SamplingParams& sampling) {
  const int64_t classes = chances.size(1);
  Tensor tokens;
  if (sampling.temperature == 0) {
    tokens = chances.argmax(1, true);
  } else {
    Tensor least = chances.amax(1, true) * sampling.min_p;
    const bool counts = sampling.top_k > 0 && sampling.top_k < classes;
    if (counts || sampling.top_p < 1) {
      const Tensor likeliest = std::get<0>(chances.topk(counts ? sampling.top_k : classes, 1));
      const Tensor sums = likeliest.cumsum(1);
      const Tensor last = sums.lt(sums.narrow(1, -1, 1) * sampling.top_p).sum(1, true);
      least = least.maximum(likeliest.gather(1, last));
    }
    std::vector<float> uniforms;
    // Rounded down, since a draw of 1 would fall past the last token.
    for (const SampleInput& draw : draws)
      uniforms.push_back(std::floor(draw.uniform * 0x1p23) * 0x1p-23);
    const Tensor kept = chances.masked_fill(chances.lt(least), 0);
    // A parallel scan rounds each sum in its own way, so the last may exceed every kept token's.
    // With the greatest of those as the total, one is always past the mark.
    const Tensor sums = kept.cumsum(1).masked_fill_(kept.eq(0), 0);
    const Tensor mark =
        sums.amax(1, true) * ops::to_tensor(uniforms, chances.device()).unsqueeze(1);
    tokens = sums.gt(mark).to(at::kByte).argmax(1, true);
  }
  return at::stack({tokens.to(at::kFloat), chances.gather(1, tokens).log()}, 1).flatten(1);
}

}  // namespace

SamplingParams SamplingParams::updated(const Fields& fields) const {
  SamplingParams result{
      .temperature = fields.non_negative("temperature", temperature),
      .top_k = fields.get("top_k", top_k),
      .top_p = fields.fraction("top_p", top_p),
      .min_p = fields.fraction("min_p", min_p),
      .repetition_penalty = fields.positive("repetition_penalty", repetition_penalty)};
  if (result.top_k < 0) fields.fail("top_k", "must not be negative");
  return result;
}

std::vector<SampledToken> sample(const Tensor& logits, std::span<const SampleInput> draws,
                                 const SamplingParams& sampling) {
  if (sampling.repetition_penalty != 1) penalise(logits, draws, sampling.repetition_penalty);
  if (sampling.temperature != 0 && sampling.temperature != 1) {
    logits.sub_(logits.amax(1, true)).div_(std::max(sampling.temperature, 1e-30));
  }
  Tensor chances = ops::empty(logits.sizes(), logits.options());
  at::_softmax_out(chances, logits, 1, false);

  std::vector<SampledToken> picks(draws.size());
  if (chances.is_cpu()) {
    const std::span all(chances.const_data_ptr<float>(), chances.numel());
    const int64_t classes = chances.size(1);
    kernels::cpu::for_each_task(std::ssize(draws), [&](int64_t row) {
      picks[row] = pick_on_host(all.subspan(row * classes, classes), draws[row].uniform, sampling);
    });
  } else {
    const Tensor found = pick_on_device(chances, draws, sampling).cpu().contiguous();
    const float* values = found.const_data_ptr<float>();
    for (size_t row = 0; row < picks.size(); ++row) {
      picks[row] = {static_cast<int32_t>(values[2 * row]), values[2 * row + 1]};
    }
  }
  if (std::ranges::any_of(picks,
                          [](const SampledToken& pick) { return std::isnan(pick.log_prob); })) {
    throw RunError("The model gave logits that are not finite. Its weights are probably damaged.");
  }
  return picks;
}

}  // namespace burnish::generate
