// Times each fused op beside the best way to do the same with ATen's own ops, on the shapes of
// SmolLM2-135M. Usage: burnish_kernel_bench [float32|bfloat16] [part of a name]

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "burnish/burnish.h"
#include "burnish/core/machine.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/optim/adamw.h"
#include "burnish/ops/pointwise/activation.h"
#include "burnish/ops/pointwise/rope.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish {
namespace {

using Work = std::function<void()>;

constexpr int64_t kTokens = 1024;
constexpr int64_t kHiddenSize = 576;
constexpr int64_t kIntermediateSize = 1536;
constexpr int64_t kHeads = 9;
constexpr int64_t kKvHeads = 3;
constexpr int64_t kHeadDim = 64;
constexpr int64_t kQkv = (kHeads + 2 * kKvHeads) * kHeadDim;
constexpr int64_t kVocabSize = 49152;

double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// A forward and a backward pass.
Work forward_backward(const Tensor& input, const std::function<Tensor(const Tensor&)>& op) {
  return [=, upstream = op(input).detach()] {
    ops::backward({op(input.detach().requires_grad_())}, {upstream});
  };
}

struct Bench {
  at::ScalarType type;
  std::string filter;

  [[nodiscard]] Tensor random(at::IntArrayRef shape) const {
    return ops::empty(shape, type).normal_(0, 0.1);
  }

  /// Alternates the two for about a second, and prints their medians.
  void compare(const std::string& name, const Work& ours, const Work& theirs,
               double operations = 0) const {
    if (name.find(filter) == std::string::npos) return;
    ours();
    theirs();
    std::vector<double> our_times;
    std::vector<double> their_times;
    double spent = 0;
    while (spent < 1 || our_times.size() < 5) {
      our_times.push_back(seconds_of(ours));
      their_times.push_back(seconds_of(theirs));
      spent += our_times.back() + their_times.back();
    }
    const double time = median(our_times);
    std::cout << formatted("| {:<38} | {:>10.2f} | {:>8.2f} | {:>5.2f} | {:>7} |\n", name,
                           time * 1e3, median(their_times) * 1e3, median(their_times) / time,
                           operations > 0 ? formatted("{:.0f}", operations / time / 1e9) : "")
              << std::flush;
  }

  void gemms(int64_t out, int64_t in) const {
    const Tensor x = random({kTokens, in});
    const Tensor weight = random({out, in});
    const Tensor grad = random({kTokens, out});
    const Tensor sum = ops::zeros({out, in}, at::kFloat);
    const auto operations = static_cast<double>(2 * kTokens * out * in);
    const auto name = [&](const char* pass) {
      return formatted("linear {} to {}, {}", in, out, pass);
    };
    compare(
        name("forward"), [&] { ops::gemm(x, weight.t()); }, [&] { x.mm(weight.t()); }, operations);
    compare(
        name("input gradient"), [&] { ops::gemm(grad, weight); }, [&] { grad.mm(weight); },
        operations);
    compare(
        name("weight gradient"), [&] { ops::gemm_into(sum, grad.t(), x, {.accumulate = true}); },
        [&] { sum.add_(grad.t().mm(x)); }, operations);
  }

  void norms() const {
    const Tensor residual = random({kTokens, kHiddenSize});
    const auto vector = [] {
      return ops::Weight{ops::zeros({kHiddenSize}, at::kFloat),
                         ops::zeros({kHiddenSize}, at::kFloat)};
    };
    const Tensor weight = random({kHiddenSize}).requires_grad_();
    for (const bool centered : {false, true}) {
      const ops::NormWeights weights{vector(), centered ? vector() : ops::Weight{}, centered, 1e-5};
      compare(centered ? "add + LayerNorm" : "add + RMSNorm",
              forward_backward(
                  residual,
                  [&](const Tensor& x) { return ops::add_norm(residual, x, weights, type).y; }),
              forward_backward(residual, [&](const Tensor& x) {
                return centered ? at::layer_norm(residual + x, {kHiddenSize}, weight, weight)
                                : at::rms_norm(residual + x, {kHiddenSize}, weight);
              }));
    }
  }

  void pointwise() const {
    const Tensor gate_and_value = random({kTokens, 2 * kIntermediateSize});
    const Tensor value = random({kTokens, kIntermediateSize}).requires_grad_();
    compare("SwiGLU",
            forward_backward(
                gate_and_value,
                [](const Tensor& x) { return ops::activation(x, ops::Activation::kSilu, true); }),
            forward_backward(value, [&](const Tensor& x) { return at::silu(x) * value; }));
    const Tensor angles = random({kTokens, kHeadDim}).to(at::kFloat);
    const Tensor cos_sin = angles.to(type).unsqueeze(1);
    compare(
        "RoPE",
        forward_backward(random({kTokens, kQkv}),
                         [&](const Tensor& x) { return ops::rope(x, angles, kHeads + kKvHeads); }),
        forward_backward(random({kTokens, kHeads + kKvHeads, kHeadDim}), [&](const Tensor& x) {
          const Tensors halves = x.chunk(2, -1);
          return x * cos_sin + at::cat({-halves[1], halves[0]}, -1) * cos_sin;
        }));
  }

  void attention(int64_t sequences, int64_t length) const {
    data::Batch batch;
    for (int64_t i = 0; i < sequences; ++i) batch.append(std::vector<int32_t>(length));
    const ops::AttentionOptions options{
        kHeads, kKvHeads, kHeadDim, 0.125,
        ops::ColumnMask::create(at::kCPU, batch.visible.first, batch.visible.end, {batch.size()})};
    const Tensor qkv = random({sequences * length, kQkv});
    const auto flash = [&](const Tensor& x) {
      const Tensors parts = x.view({sequences, length, -1, kHeadDim})
                                .transpose(1, 2)
                                .split_with_sizes({kHeads, kKvHeads, kKvHeads}, 1);
      return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true, {}, true);
    };
    compare(formatted("attention, {} x {} tokens", sequences, length),
            forward_backward(qkv, [&](const Tensor& x) { return ops::attention(x, options); }),
            forward_backward(qkv, flash),
            static_cast<double>(7 * sequences * length * length * kHeads * kHeadDim));
  }

  void head() const {
    constexpr int64_t kTargets = 512;
    const Tensor hidden = random({kTargets, kHiddenSize}).requires_grad_();
    const ops::Weight weight{random({kVocabSize, kHiddenSize}),
                             ops::zeros({kVocabSize, kHiddenSize}, at::kFloat)};
    const Tensor leaf = weight.value.detach().requires_grad_();
    const Tensor targets = ops::empty({kTargets}, at::kLong).random_(kVocabSize);
    const Tensor weights = ops::empty({kTargets}, at::kFloat).fill_(1);
    compare(
        "linear + cross-entropy, 512 tokens",
        [&] { ops::linear_cross_entropy(hidden, {weight}, targets, weights); },
        [&] { at::cross_entropy_loss(hidden.mm(leaf.t()).to(at::kFloat), targets).backward(); },
        6.0 * kTargets * kHiddenSize * kVocabSize);
  }

  void optimizer() const {
    constexpr int64_t kCount = 32 << 20;
    const auto buffer = [] { return ops::empty({kCount}, at::kFloat).fill_(0.1); };
    const ops::AdamWBuffers ours{
        {buffer().to(type), type == at::kFloat ? Tensor() : ops::zeros({kCount}, at::kShort)},
        buffer(),
        buffer(),
        buffer()};
    const Tensors theirs{buffer(), buffer(), buffer(), buffer(), buffer()[0]};
    compare(
        "clipping + AdamW, 32M weights",
        [&] {
          const Tensor scale = ops::zeros({1}, at::kFloat);
          ops::add_sum_of_squares(scale, ours.grad);
          ops::adamw(ours, {1, 0.9F, 0.999F, 0.1F, 0.001F, 1e-5F, 1, 1e-8F}, scale.fill_(1));
        },
        [&] {
          theirs[1].mul_(theirs[1].norm().clamp(1, 1));
          at::_fused_adamw_({theirs[0]}, {theirs[1]}, {theirs[2]}, {theirs[3]}, {}, {theirs[4]},
                            1e-5, 0.9, 0.999, 0, 1e-8, false, false);
        });
  }
};

void run(const std::vector<std::string>& arguments) {
#ifdef __GLIBC__
  // ATen at its best: malloc keeps freed memory, so that its time is not spent in page faults.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
  limit_threads();
  const Bench bench{models::dtype_from_name(arguments.empty() ? "bfloat16" : arguments[0]),
                    arguments.size() > 1 ? arguments[1] : ""};
  const auto* chosen = ops::cpu_kernels();
  require(chosen != nullptr,
          "BURNISH_KERNELS selects the reference implementations, so there is nothing to time.");
  const ops::KernelReport report = ops::kernel_report(at::kCPU, bench.type);
  require(report.fallbacks.empty(), "These have no working kernel, so nothing is timed: {}.",
          joined(report.fallbacks));
  const auto type = bench.type == at::kFloat ? kernels::Dtype::kF32 : kernels::Dtype::kBf16;
  std::cout
      << formatted("{} kernels, {}, {} tokens, matmul peak {:.0f} GFLOP/s\n\n", chosen->table.name,
                   models::dtype_name(bench.type), kTokens,
                   kernels::cpu::matmul_peak(*chosen, type) / 1e9)
      << "| Op, forward and backward unless named  | Burnish ms |  ATen ms | Ratio | GFLOP/s |\n"
      << "|---|--:|--:|--:|--:|\n";
  bench.gemms(kQkv, kHiddenSize);
  bench.gemms(2 * kIntermediateSize, kHiddenSize);
  bench.gemms(kHiddenSize, kIntermediateSize);
  bench.norms();
  bench.pointwise();
  bench.attention(5, 200);
  bench.attention(1, 2048);
  bench.head();
  bench.optimizer();
}

}  // namespace
}  // namespace burnish

int main(int count, char** values) {
  try {
    burnish::run({values + 1, values + count});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
