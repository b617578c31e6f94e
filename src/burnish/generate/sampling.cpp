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

void apply_repetition_penalty(const Tensor& logits, std::span<const SampleInput> inputs,
                              double penalty) {
  std::vector<int64_t> offsets;
  for (int64_t row = 0; row < std::ssize(inputs); ++row) {
    for (const int32_t token : inputs[row].history) {
      if (token < logits.size(1)) offsets.push_back(row * logits.size(1) + token);
    }
  }
  // A repeated token gets the same value each time, so duplicate indices are harmless.
  const Tensor index = ops::to_tensor(offsets, logits.device());
  const Tensor seen = logits.view(-1).index_select(0, index);
  logits.view(-1).index_copy_(0, index, (seen * penalty).where(seen.lt(0), seen / penalty));
}

/// The probability below which top-k, top-p and min-p filter a token out.
float min_kept_prob(std::span<const float> probs, const SamplingParams& sampling) {
  const bool has_top_k = sampling.top_k > 0 && sampling.top_k < std::ssize(probs);
  if (!has_top_k && sampling.top_p == 1 && sampling.min_p == 0) return 0;
  std::vector<float> top_probs(has_top_k ? sampling.top_k : 1);
  std::ranges::partial_sort_copy(probs, top_probs, std::greater{});
  float min_prob = has_top_k ? top_probs.back() : 0;
  if (sampling.top_p < 1) {
    const double total = has_top_k ? std::reduce(top_probs.begin(), top_probs.end(), 0.0) : 1;
    if (!has_top_k) {
      // Tokens below this sum to less than 1 - top_p, so they need no sorting.
      const float negligible = std::min<float>(
          (1 - sampling.top_p) / static_cast<double>(probs.size()), top_probs.front());
      top_probs.clear();
      std::ranges::copy_if(probs, std::back_inserter(top_probs),
                           [&](float prob) { return prob >= negligible; });
      std::ranges::sort(top_probs, std::greater{});
    }
    double sum = 0;
    for (const float prob : top_probs) {
      min_prob = prob;
      sum += prob;
      if (sum >= sampling.top_p * total) break;
    }
  }
  return std::max(min_prob, static_cast<float>(sampling.min_p) * top_probs.front());
}

SampledToken sample_on_host(std::span<const float> probs, double uniform,
                            const SamplingParams& sampling) {
  if (std::isnan(probs[0])) return {0, NAN};  // after a softmax, one NaN means that all are
  // Inverse-CDF sampling in two levels. Blocks are summed in SIMD lanes, so the loop vectorizes.
  constexpr size_t kBlock = 256;
  constexpr size_t kLanes = 8;
  const float min_prob =
      sampling.temperature == 0 ? std::ranges::max(probs) : min_kept_prob(probs, sampling);
  const auto kept = [min_prob](float prob) { return prob >= min_prob ? prob : 0; };
  std::vector<double> ends;
  double total = 0;
  for (size_t first = 0; first < probs.size(); first += kBlock) {
    const auto block = probs.subspan(first, std::min(kBlock, probs.size() - first));
    std::array<float, kLanes> sums{};
    for (size_t i = 0; i < block.size(); ++i) sums[i % kLanes] += kept(block[i]);
    ends.push_back(total += std::reduce(sums.begin(), sums.end()));
  }
  // Greedy decoding takes the first maximum.
  double left = sampling.temperature == 0 ? 0 : uniform * total;
  const size_t block = std::ranges::upper_bound(ends, left) - ends.begin();
  if (block > 0) left -= ends[block - 1];
  size_t token = 0;
  for (size_t i = block * kBlock; i < std::min((block + 1) * kBlock, probs.size()) && left >= 0;
       ++i) {
    if (kept(probs[i]) > 0) token = i;
    left -= kept(probs[i]);
  }
  return {static_cast<int32_t>(token), std::log(probs[token])};
}

/// The same sampling in ATen. Returns fp32 [rows, 2]: the token and its log-probability.
Tensor sample_on_device(const Tensor& probs, std::span<const SampleInput> inputs,
                        const SamplingParams& sampling) {
  const int64_t vocab_size = probs.size(1);
  Tensor tokens;
  if (sampling.temperature == 0) {
    tokens = probs.argmax(1, true);
  } else {
    Tensor min_prob = probs.amax(1, true) * sampling.min_p;
    const bool has_top_k = sampling.top_k > 0 && sampling.top_k < vocab_size;
    if (has_top_k || sampling.top_p < 1) {
      const Tensor top_probs = std::get<0>(probs.topk(has_top_k ? sampling.top_k : vocab_size, 1));
      const Tensor sums = top_probs.cumsum(1);
      const Tensor last = sums.lt(sums.narrow(1, -1, 1) * sampling.top_p).sum(1, true);
      min_prob = min_prob.maximum(top_probs.gather(1, last));
    }
    std::vector<float> uniforms;
    // Rounded down, since a value that rounded up to 1 would fall past the last token.
    for (const SampleInput& input : inputs)
      uniforms.push_back(std::floor(input.uniform * 0x1p23) * 0x1p-23);
    const Tensor kept = probs.masked_fill(probs.lt(min_prob), 0);
    // A parallel scan rounds each prefix sum differently, so the last may exceed that of every kept
    // token. Taking the largest of those as the total guarantees that one passes the threshold.
    const Tensor sums = kept.cumsum(1).masked_fill_(kept.eq(0), 0);
    const Tensor threshold =
        sums.amax(1, true) * ops::to_tensor(uniforms, probs.device()).unsqueeze(1);
    tokens = sums.gt(threshold).to(at::kByte).argmax(1, true);
  }
  return at::stack({tokens.to(at::kFloat), probs.gather(1, tokens).log()}, 1).flatten(1);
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

std::vector<SampledToken> sample(const Tensor& logits, std::span<const SampleInput> inputs,
                                 const SamplingParams& sampling) {
  if (sampling.repetition_penalty != 1)
    apply_repetition_penalty(logits, inputs, sampling.repetition_penalty);
  if (sampling.temperature != 0 && sampling.temperature != 1) {
    logits.sub_(logits.amax(1, true)).div_(std::max(sampling.temperature, 1e-30));
  }
  Tensor probs = ops::empty(logits.sizes(), logits.options());
  at::_softmax_out(probs, logits, 1, false);

  std::vector<SampledToken> sampled(inputs.size());
  if (probs.is_cpu()) {
    const std::span all(probs.const_data_ptr<float>(), probs.numel());
    const int64_t vocab_size = probs.size(1);
    kernels::cpu::for_each_task(std::ssize(inputs), [&](int64_t row) {
      sampled[row] =
          sample_on_host(all.subspan(row * vocab_size, vocab_size), inputs[row].uniform, sampling);
    });
  } else {
    const Tensor found = sample_on_device(probs, inputs, sampling).cpu().contiguous();
    const float* values = found.const_data_ptr<float>();
    for (size_t row = 0; row < sampled.size(); ++row) {
      sampled[row] = {static_cast<int32_t>(values[2 * row]), values[2 * row + 1]};
    }
  }
  if (std::ranges::any_of(sampled,
                          [](const SampledToken& result) { return std::isnan(result.log_prob); })) {
    throw RunError("The model gave logits that are not finite. Its weights are probably damaged.");
  }
  return sampled;
}

}  // namespace burnish::generate
