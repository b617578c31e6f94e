// The GPU path, on the device that BURNISH_TEST_DEVICE names, or else on the emulated GPU.

#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <cstdlib>

#include "burnish/burnish.h"
#include "burnish/generate/sampling.h"
#include "burnish/ops/attention/attention.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/linear/linear.h"
#include "burnish/ops/loss/cross_entropy.h"
#include "burnish/ops/pointwise/activation.h"
#include "burnish/ops/pointwise/norm.h"
#include "burnish/ops/pointwise/rope.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/ops/runtime/dispatch.h"
#include "emulated_gpu.h"
#include "op_cases.h"

namespace burnish::testing {
namespace {

bool is_emulated() { return std::getenv("BURNISH_TEST_DEVICE") == nullptr; }

at::Device gpu() {
  if (!is_emulated())
    return ops::empty({0}, at::Device(std::getenv("BURNISH_TEST_DEVICE"))).device();
  emulated_install(true);
  return {at::kPrivateUse1, 1};  // not the current device, so each launch must switch to it
}

class GpuOps : public ::testing::TestWithParam<OpCase> {};

TEST_P(GpuOps, MatchTheReferenceInAnyThreadOrder) {
  const OpCase& op = GetParam();
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    ASSERT_TRUE(ops::kernel_report(gpu(), dtype).failed.empty());
    const OpTestCase test_case{dtype, dtype, false, gpu()};
    const Tensors actual = op.run(test_case);
    expect_near_reference(op, test_case, actual, op.roundings + op.vendor_roundings);
    if (!is_emulated() || dtype != at::kBFloat16) continue;
    emulated_run_backwards(true);
    const Tensors again = op.run(test_case);
    emulated_run_backwards(false);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(again[i].cpu().equal(actual[i].cpu())) << "result " << i << " shows a race";
    }
  }
  EXPECT_EQ(emulated_count("launch 0"), 0);
}

INSTANTIATE_TEST_SUITE_P(Table, GpuOps, ::testing::ValuesIn(op_cases()),
                         [](const auto& instance) { return instance.param.name; });

TEST(Gpu, RunsEveryKernelInBf16AndFp16) {
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const ops::KernelReport report = ops::kernel_report(gpu(), dtype);
    EXPECT_EQ(report.kernels, "cuda");
    EXPECT_EQ(report.fallbacks, std::vector<std::string>{});
  }
}

TEST(Gpu, FlashAttentionPassesItsCheckAtEveryHeadSize) {
  for (const ops::Op op : {ops::Op::kAttention, ops::Op::kCachedAttention}) {
    for (const int64_t head_dim : {32, 80, 96, 192, 256})
      EXPECT_TRUE(ops::flash_head_dim_ok(op, gpu(), at::kBFloat16, head_dim)) << head_dim;
  }
}

/// A copy whose rows lie 2^31 elements apart. Only the rows' own pages are ever touched.
Tensor with_huge_stride(const Tensor& x) {
  const std::array<int64_t, 2> strides{int64_t{1} << 31, 1};
  const int64_t count = (x.size(0) - 1) * strides[0] + x.size(1);
  if (!is_emulated())
    return ops::empty({count}, x.options()).as_strided(x.sizes(), strides).copy_(x);
  const size_t bytes = count * x.element_size();
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return at::from_blob(
             data, x.sizes(), strides, [bytes](void* all) { munmap(all, bytes); }, x.options(),
             x.device())
      .copy_(x);
}

TEST(Gpu, KernelsUse64BitRowOffsets) {
  const auto results = [](bool far) {
    ops::RandomInputs inputs({at::kBFloat16, at::kBFloat16, false, gpu()});
    const Tensor dense = inputs.normal({3, 64});
    const Tensor x = inputs.input(far ? with_huge_stride(dense) : dense);
    const Tensor sums = inputs.normal_fp32({64});
    ops::add_column_sums(sums, x.detach());
    const ops::NormWeights weights{inputs.weight(inputs.normal_fp32({64})), {}, false, 1e-5};
    const Tensor scored = x.detach();
    Tensors all = inputs.backward_and_collect({ops::add_norm(x, {}, weights, at::kBFloat16).y,
                                               ops::rope(x, inputs.normal_fp32({3, 16}), 3),
                                               ops::activation(x, ops::Activation::kSilu, true),
                                               ops::dropout(x, inputs.dropout(0.5, 3)), sums});
    all.push_back(ops::cross_entropy_in_place(scored, inputs.ids(3, 64), inputs.normal_fp32({3}),
                                              at::kBFloat16)
                      .grad);
    return all;
  };
  const Tensors near = results(false);
  const Tensors far = results(true);
  for (size_t i = 0; i < near.size(); ++i) EXPECT_EQ(ops::relative_error(far[i], near[i]), 0) << i;
}

TEST(Gpu, CrossEntropyGivesNanForABadLogitOrAnOutOfRangeTarget) {
  const Tensor logits = ops::zeros({4, 40}, at::kFloat);
  const Tensor targets = ops::zeros({4}, at::kLong);
  logits[0][7].fill_(-INFINITY);
  logits[1][33].fill_(NAN);
  targets[2].fill_(40);
  targets[3].fill_(-1);
  const Tensor weights = ops::zeros({4}, at::kFloat).add_(1).to(gpu());
  const auto [scores, grad] =
      ops::cross_entropy_in_place(logits.to(gpu()), targets.to(gpu()), weights, at::kFloat);
  EXPECT_NEAR(scores[0][ops::TokenScore::kEntropy].item<float>(), std::log(39.0F), 1e-5);
  EXPECT_TRUE(grad[0].isfinite().all().item<bool>());
  EXPECT_TRUE(scores.slice(0, 1).select(1, ops::TokenScore::kLoss).isnan().all().item<bool>());
  EXPECT_TRUE(grad.slice(0, 1).isnan().all().item<bool>());
}

TEST(Gpu, KernelsRejectAHostTensor) {
  const Tensor x = ops::zeros({2, 8}, at::kFloat);
  EXPECT_THROW(ops::rope(x.to(gpu()), x, 1), std::invalid_argument);
}

class EmulatedDevice : public ::testing::Test {
  void SetUp() override {
    if (!is_emulated()) GTEST_SKIP() << "needs the emulated GPU";
  }
  void TearDown() override {
    if (is_emulated()) emulated_break("");
  }
};

// A real GPU may lack FP8.
TEST_F(EmulatedDevice, EveryDeclaredKernelPassesItsSelfCheck) { expect_kernels_as_declared(gpu()); }

TEST_F(EmulatedDevice, RejectsAnOpThatMixesDevices) {
  const Tensor x = ops::zeros({2, 2}, at::kFloat);
  EXPECT_THROW(x.to(gpu()).mm(x), c10::Error);
  EXPECT_THROW(x.to(gpu()).index_select(0, x[0].to(at::kLong)), c10::Error);
}

TEST_F(EmulatedDevice, StaysWithinPlannedMemoryWithKernelsOrFallbacks) {
  const auto model = models::Model::random(
      R"({"model_type": "llama", "hidden_size": 64, "intermediate_size": 320, "vocab_size": 128,
          "num_hidden_layers": 12, "num_attention_heads": 2})",
      1, {at::kBFloat16, gpu(), true});
  data::Examples examples;
  for (int row = 0; row < 4; ++row) examples.add(std::vector<int32_t>(60, 3));
  const data::Dataset data(examples);
  objectives::Sft objective(model->decoder(), data);
  for (const std::string& kernels : {std::string("plain"), ops::available_kernels().front()}) {
    ops::use_kernels(kernels);
    const auto plan = train::plan_memory(
        model->decoder(), {.stats = plan::WorkloadStats::of(objective.workload(), {4, {4}}, 1),
                           .used_bytes = ops::memory_usage(gpu()).used_bytes});
    c10::getDeviceAllocator(gpu().type())->resetPeakStats(gpu().index());
    const optim::Optimizer optimizer(model->decoder().parameters(), {});
    EXPECT_EQ(objective.forward_backward({0, std::vector<int64_t>{0, 1, 2, 3}}, plan.execution)
                  .get()
                  .tokens,
              240);
    const double ratio =
        static_cast<double>(ops::peak_memory_bytes(gpu())) / static_cast<double>(plan.peak_bytes);
    EXPECT_LT(ratio, 1.1) << kernels;  // the plan has 10% headroom
    EXPECT_GT(ratio, 0.75) << kernels;
  }
}

TEST_F(EmulatedDevice, RunsOneFlashCallForDocumentsAndTwoForASharedPrompt) {
  ASSERT_TRUE(ops::has_fused_kernel(ops::Op::kAttention, gpu(), at::kBFloat16));
  const std::map<std::string, int64_t> expected{
      {"attention_packed", 1},        {"attention_window", 1},
      {"attention_shared_prompt", 2}, {"attention_dropout", 0},
      {"cached_attention_decode", 1}, {"cached_attention_prefill_window", 1}};
  std::map<std::string, int64_t> calls;
  for (const OpCase& op : op_cases()) {
    if (!expected.contains(op.name)) continue;
    op.run({at::kBFloat16, at::kBFloat16, false, gpu()});  // Runs the self-check for its head_dim.
    const int64_t before = emulated_count("flash");
    op.run({at::kBFloat16, at::kBFloat16, false, gpu()});
    calls[op.name] = emulated_count("flash") - before;
  }
  EXPECT_EQ(calls, expected);
}

TEST_F(EmulatedDevice, FallsBackFromFlashAttentionOnlyForAFailingHeadDim) {
  const at::Device device = gpu();
  emulated_break("large head_dim");
  const auto flash_calls = [&](int64_t head_dim) {
    ops::RandomInputs inputs({at::kBFloat16, at::kBFloat16, false, device});
    const auto mask = ops::ColumnMask::create(device, {0, 1, 2}, {3, 3, 3}, {3});
    const int64_t before = emulated_count("flash");
    ops::attention(inputs.normal({3, 4 * head_dim}), {2, 1, head_dim, 0.1, mask});
    return emulated_count("flash") - before;
  };
  ::testing::internal::CaptureStderr();
  for (const int64_t head_dim : {64, 192, 256}) flash_calls(head_dim);
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("with head_dim 256"), std::string::npos);
  EXPECT_EQ(flash_calls(64), 1);
  EXPECT_EQ(flash_calls(192), 0);
  EXPECT_EQ(flash_calls(256), 0);
}

TEST_F(EmulatedDevice, NeverSamplesAFilteredTokenDespiteCumsumRounding) {
  const at::Device device = gpu();
  emulated_break("cumsum");
  const Tensor logits = ops::zeros({1, 40}, at::kFloat);
  logits[0].slice(0, 5, 8).fill_(9);
  const generate::SamplingParams sampling{.temperature = 1, .min_p = 0.5};
  for (const auto& [uniform, token] : {std::pair{0.0, 5}, {0.5, 6}, {1 - 1e-12, 7}}) {
    const std::vector<generate::SampleInput> inputs{{uniform, {}}};
    EXPECT_EQ(generate::sample(logits.to(device), inputs, sampling).at(0).token, token);
  }
}

TEST_F(EmulatedDevice, RunsFp8OnTensorCoresOrEmulatesIt) {
  for (const bool has_tensor_cores : {true, false}) {
    const at::Device device = gpu();
    emulated_break(has_tensor_cores ? "" : "fp8");
    for (const bool blockwise : {false, true}) {
      const auto results = [&](at::Device where) {
        ops::RandomInputs inputs({at::kBFloat16, at::kBFloat16, false, where});
        const Tensor x = inputs.input(inputs.normal({131, 70}));
        const ops::LinearWeights weights{inputs.weight(inputs.normal({141, 70})),
                                         inputs.weight(inputs.normal_fp32({141})),
                                         {},
                                         {ops::Fp8::kHybrid, blockwise}};
        return inputs.backward_and_collect({ops::linear(x, weights)});
      };
      ::testing::internal::CaptureStderr();
      EXPECT_EQ(ops::has_fp8_gemm(device, at::kBFloat16, {ops::Fp8::kHybrid, blockwise}),
                has_tensor_cores);
      EXPECT_EQ(::testing::internal::GetCapturedStderr().empty(), has_tensor_cores);
      const int64_t before = emulated_count("fp8");
      const Tensors found = results(device);
      EXPECT_EQ(emulated_count("fp8") - before, has_tensor_cores ? 3 : 0);
      const Tensors expected = results(at::kCPU);
      for (size_t i = 0; i < found.size(); ++i)
        EXPECT_LE(ops::relative_error(found[i], expected[i]), 2 * 0x1p-8) << i;
    }
  }
}

TEST_F(EmulatedDevice, FallsBackWhenAKernelFailsItsSelfCheck) {
  for (const auto& [name, example] : {std::pair{"norm", "rms_norm_64_fp32"},
                                      {"rope", "rope_64"},
                                      {"attention", "attention_shared_prompt"}}) {
    const at::Device device = gpu();
    emulated_break(name);
    ::testing::internal::CaptureStderr();
    const ops::KernelReport report = ops::kernel_report(device, at::kBFloat16);
    EXPECT_NE(::testing::internal::GetCapturedStderr().find(name + std::string(" kernel failed")),
              std::string::npos);
    EXPECT_TRUE(report.failed.contains(name));
    EXPECT_EQ(std::ranges::count(report.fused, "activation"), 1);
    const auto cases = op_cases();
    const OpCase& op = *std::ranges::find(cases, example, &OpCase::name);
    const OpTestCase test_case{at::kBFloat16, at::kBFloat16, false, device};
    expect_near_reference(op, test_case, op.run(test_case), op.roundings);
  }
}

}  // namespace
}  // namespace burnish::testing
