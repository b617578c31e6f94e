#include "burnish/hardware/probe.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "burnish/core/machine.h"
#include "burnish/core/pool.h"
#include "burnish/kernels/cpu/threads.h"
#include "burnish/ops/attention/attention.h"
#include "burnish/ops/linear/linear.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::doctor {
namespace {

/// Some work that can be repeated, and how much it is.
struct Trial {
  std::function<void()> run;
  double amount = 0;
  std::vector<double> seconds;

  void time(at::Device device) {
    ops::DeviceTimer timer(device);
    run();
    timer.stop();
    seconds.push_back(timer.seconds());
  }
  /// By the median, and without the first run, which faults its memory in.
  [[nodiscard]] double rate() {
    std::sort(seconds.begin() + 1, seconds.end());
    return amount / seconds[(seconds.size() + 1) / 2];
  }
};

/// A GPU draws less power on constant values, and would seem faster than it is.
Tensor varied(int64_t rows, int64_t columns, const at::TensorOptions& options) {
  const Tensor values = ops::empty({rows * columns}, options);
  std::vector<float> pattern(4099);
  for (size_t i = 0; i < pattern.size(); ++i)
    pattern[i] = static_cast<float>(i * 2654435761U % 2001) / 10000 - 0.1F;
  const Tensor piece = ops::to_tensor(pattern, options.device());
  const int64_t whole = values.numel() / piece.numel();
  values.zero_().narrow(0, 0, whole * piece.numel()).view({whole, piece.numel()}).copy_(piece);
  return values.view({rows, columns});
}

Trial linear_trial(const at::TensorOptions& options) {
  const bool is_large = ops::is_gpu(options.device()) && !options.device().is_privateuseone();
  const int64_t tokens = is_large ? 8192 : 512 * std::clamp(kernels::cpu::thread_count() / 4, 1, 4);
  const int64_t in = is_large ? 4096 : 1024;
  const int64_t out = 2 * in;
  const ops::LinearWeights weights{
      {varied(out, in, options), ops::zeros({out, in}, options.dtype(at::kFloat))}};
  return {[=, x = varied(tokens, in, options), y = ops::empty({tokens, out}, options),
           grad = ops::empty({tokens, in}, options)] {
            ops::linear_backward(grad, y, x, ops::linear_forward(y, x, weights), weights);
          },
          6 * static_cast<double>(tokens * in * out)};
}

Trial attention_trial(const at::TensorOptions& options) {
  const bool is_large = options.device().is_cuda();
  const int64_t tokens = is_large ? 8192 : 1024;
  const int64_t heads = is_large ? 32 : std::max(8, 2 * kernels::cpu::thread_count());
  const int64_t size = is_large ? 128 : 64;
  std::vector<int32_t> first(tokens);
  std::iota(first.begin(), first.end(), 0);
  const std::vector<int32_t> end(tokens, static_cast<int32_t>(tokens));
  const ops::AttentionOptions how{heads, heads / 2, size, 0.125,
                                  ops::ColumnMask::create(options.device(), first, end, {tokens})};
  return {[how, qkv = varied(tokens, 2 * heads * size, options),
           slope = varied(tokens, heads * size, options)] {
            const c10::AutoGradMode with_grad(true);
            Tensor grad;
            ops::backward({ops::attention(ops::capture_gradient(qkv, grad), how)}, {slope});
          },
          7 * static_cast<double>(tokens * tokens * heads * size)};
}

Trial memory_trial(const at::TensorOptions& options) {
  // Past any cache.
  const int64_t count = int64_t{options.device().is_cuda() ? 128 : 32} << 20;
  const auto wide = options.dtype(at::kFloat);
  return {[a = ops::zeros({count}, wide), b = ops::zeros({count}, wide)] { a.add_(b); },
          12 * static_cast<double>(count)};
}

Trial call_trial(const at::TensorOptions& options) {
  constexpr int kCalls = 200;
  return {[a = ops::zeros({16, 64}, options), w = ops::zeros({64, 64}, options)] {
            for (int call = 0; call < kCalls; ++call) static_cast<void>(ops::linear(a, {{w}}));
          },
          kCalls};
}

Throughput run_trials(at::Device device, at::ScalarType type, double seconds) {
  const auto options = at::TensorOptions(device).dtype(type);
  std::array trials{linear_trial(options), attention_trial(options), memory_trial(options),
                    call_trial(options)};
  const auto until = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  // They take turns, so that a disturbance falls on all alike.
  while (trials.back().seconds.size() < 2 || std::chrono::steady_clock::now() < until) {
    trials[0].time(device);
    for (Trial& trial : trials) trial.time(device);
  }
  return {trials[0].rate(), trials[1].rate(), trials[2].rate(), 1 / trials[3].rate()};
}

}  // namespace

Throughput measure_throughput(at::Device device, at::ScalarType type, double seconds) {
  limit_threads();
  const c10::DeviceGuard guard(device);
  const Throughput rates = run_trials(device, type, seconds);
  pool::trim();
  return rates;
}

void keep_busy(at::Device device, at::ScalarType type, const std::function<bool()>& goes_on) {
  const c10::DeviceGuard guard(device);
  Trial trial = linear_trial(at::TensorOptions(device).dtype(type));
  while (goes_on()) trial.time(device);
}

CollectiveBandwidth measure_collectives(const comm::Group& ranks, at::Device device) {
  constexpr int kRounds = 6;
  const int64_t size = ranks.size();
  const int64_t each = (int64_t{device.is_cuda() ? 64 : 8} << 20) / size;
  const auto wide = at::TensorOptions(device).dtype(at::kFloat);
  const Tensor all = ops::zeros({each * size}, wide);
  const Tensor other = ops::zeros({each * size}, wide);
  const std::vector<int64_t> counts(size, each);
  const auto rate = [&](double amount, std::function<void()> run) {
    Trial trial{std::move(run), amount};
    ranks.barrier("timing a collective");
    for (int round = 0; round < kRounds; ++round) trial.time(device);
    return trial.rate();
  };
  const auto leaving = static_cast<double>(4 * each * (size - 1));
  return {size, rate(2 * leaving, [&] { ranks.all_reduce(all); }),
          rate(leaving, [&] { ranks.all_gather(all); }),
          rate(leaving, [&] { ranks.all_to_all(other, all, counts, counts)(); }),
          1 / rate(1, [&] { ranks.all_reduce(all.narrow(0, 0, 1)); })};
}

}  // namespace burnish::doctor
