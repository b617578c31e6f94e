#include <gtest/gtest.h>

#include <cmath>

#include "burnish/ops/optim/quantized_moment.h"
#include "burnish/ops/optim/stochastic_rounding.h"
#include "burnish/ops/quant/fp8.h"
#include "burnish/ops/runtime/dispatch.h"
#include "burnish/ops/runtime/gradient.h"
#include "burnish/ops/runtime/op_test_case.h"
#include "burnish/optim/state_quantization.h"

namespace burnish {
namespace {

double mean_of(const Tensor& x) { return x.to(at::kDouble).mean().item<double>(); }
double distance(const Tensor& a, const Tensor& b) {
  return std::sqrt(mean_of((a.to(at::kFloat) - b).square()) / mean_of(b.square()));
}

/// Runs once for each set of kernels, and once for the reference implementations.
class Rounding : public ::testing::TestWithParam<std::string> {
 protected:
  ops::RandomInputs random{{at::kFloat, at::kFloat, false}};

 private:
  void SetUp() override { ops::use_kernels(GetParam()); }
  void TearDown() override { ops::use_kernels(ops::available_kernels().front()); }
};

TEST_P(Rounding, StochasticAddKeepsAddendsThatRoundToNearestLoses) {
  const Tensor sum = ops::empty({10'000}, at::kBFloat16).fill_(1);
  const Tensor addend = ops::empty({10'000}, at::kFloat).fill_(0x1p-10);
  ops::StochasticRounding rounding;
  for (int step = 0; step < 256; ++step) ops::stochastic_add(sum, addend, rounding.next_seed());
  // Each addition has a deviation of 2^-7 sqrt(7) / 8, which makes 4.1e-4 in this mean.
  EXPECT_NEAR(mean_of(sum), 1.25, 5 * 4.1e-4);
  EXPECT_NEAR(sum.to(at::kFloat).std().item<double>(), 0.0413, 0.002);
}

TEST_P(Rounding, PropagatesNanAndInfinity) {
  const Tensor sum = ops::zeros({4}, at::kBFloat16);
  const Tensor x = ops::zeros({4}, at::kFloat);
  x.view(at::kInt)[0].fill_(0x7fffffff);  // a NaN that a carry would turn into zero
  x.view(at::kInt)[1].fill_(-1);
  x[2].fill_(-INFINITY);
  ops::stochastic_add(sum, x, 3);
  EXPECT_TRUE(sum.slice(0, 0, 2).isnan().all().item<bool>());
  EXPECT_EQ(sum[2].item<float>(), -INFINITY);
  EXPECT_EQ(sum[3].item<float>(), 0);
}

TEST_P(Rounding, SumsRepeatedRowsOfABf16GradientInFp32First) {
  ops::StochasticRounding rounding;
  const ops::Weight in_bf16{{}, random.normal_fp32({9, 33}).to(at::kBFloat16), &rounding};
  const ops::Weight in_fp32{{}, in_bf16.grad.to(at::kFloat)};
  const Tensor ids = random.ids(4000, 7);
  const Tensor rows = random.normal_fp32({4000, 33}, 0.001) + 0.001;
  for (const ops::Weight& weight : {in_bf16, in_fp32}) ops::add_rows_to_grad(weight, ids, rows);
  EXPECT_TRUE(
      (in_bf16.grad - in_fp32.grad).abs().le(in_fp32.grad.abs() * 0x1p-7).all().item<bool>());
}

TEST_P(Rounding, LetsAnEightBitMomentFollowChangesFarBelowOneQuantizationStep) {
  constexpr int64_t kBlocks = 200;
  const ops::QuantizedMoment moment{ops::zeros({kBlocks * ops::kMomentBlock}, at::kByte),
                                    ops::zeros({kBlocks}, at::kFloat), true};
  Tensor exact = random.normal_fp32(moment.data.sizes()).exp();
  const Tensor target = random.normal_fp32(moment.data.sizes()).exp();
  const Tensor start = exact;
  ops::quantize_moment(moment, exact, 0);
  for (uint32_t step = 1; step <= 700; ++step) {
    exact = exact.lerp(target, 0.001);
    ops::quantize_moment(moment, ops::dequantize_moment(moment).lerp(target, 0.001),
                         Hash().add(step).value32());
  }
  // A moment that never moved would be as far off as `start`.
  const Tensor ratio = ops::dequantize_moment(moment) / exact;
  EXPECT_NEAR(mean_of(ratio), 1, 0.03);
  EXPECT_LT(mean_of(ratio.log().abs()), mean_of((start / exact).log().abs()) / 3);
}

TEST_P(Rounding, NeverTakesASecondMomentToZeroAndKeepsDecodedValues) {
  for (const bool squares : {false, true}) {
    const Tensor values =
        random.normal_fp32({3200}, 8).exp() *
        (squares ? ops::zeros({1}, at::kFloat) + 1 : random.normal_fp32({3200}).sign());
    const ops::QuantizedMoment moment{ops::zeros({3200}, at::kByte), ops::zeros({100}, at::kFloat),
                                      squares};
    ops::quantize_moment(moment, values, 1);
    const Tensor decoded = ops::dequantize_moment(moment);
    EXPECT_TRUE(!squares || decoded.gt(0).all().item<bool>());
    ops::quantize_moment(moment, decoded, 2);
    EXPECT_TRUE(ops::dequantize_moment(moment).equal(decoded));
  }
}

/// Rounds with torch's own FP8 dtypes, block by block.
Tensor cast_in_blocks(const Tensor& x, int64_t rows, int64_t columns, at::ScalarType dtype) {
  const double largest = dtype == at::kFloat8_e4m3fn ? 448 : 57344;
  Tensor out = x.to(at::kFloat).clone();
  for (const Tensor& stripe : out.split(rows)) {
    for (const Tensor& block : stripe.split(columns, 1)) {
      const auto amax = block.abs().max().item<double>();
      const double factor = amax > 0 ? std::exp2(std::floor(std::log2(largest / amax))) : 1;
      block.copy_((block * factor).to(dtype).to(at::kFloat) / factor);
    }
  }
  return out;
}

TEST_P(Rounding, Fp8MatchesTorchsCastWithBlockwiseScales) {
  using enum ops::Fp8Operand::Role;
  const Tensor values_fp32 = random.normal_fp32({131, 261}) *
                             random.normal_fp32({131, 261}, 3).exp() *
                             random.normal_fp32({131, 1}, 4).exp();
  values_fp32[5].zero_();
  for (const Tensor& x :
       {values_fp32, values_fp32.to(at::kBFloat16), values_fp32.t().to(at::kBFloat16)}) {
    for (const auto role : {kActivation, kWeight, kGradient}) {
      const at::ScalarType dtype = role == kGradient ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn;
      EXPECT_TRUE(ops::fp8_round({x, role}, {ops::Fp8::kHybrid, true})
                      .to(at::kFloat)
                      .equal(cast_in_blocks(x, role == kWeight ? 128 : 1, 128, dtype)));
      EXPECT_TRUE(ops::fp8_round({x, role}, {ops::Fp8::kE4m3, false})
                      .to(at::kFloat)
                      .equal(cast_in_blocks(x, 999, 999, at::kFloat8_e4m3fn)));
    }
  }
  for (const float bad : {NAN, INFINITY}) {
    values_fp32[0][0].fill_(bad);
    EXPECT_FALSE(ops::fp8_round({values_fp32, kGradient}, {ops::Fp8::kHybrid, true})[0][0]
                     .isfinite()
                     .item<bool>());
  }
}

std::vector<std::string> kernels_and_reference() {
  std::vector<std::string> names = ops::available_kernels();
  names.emplace_back("plain");
  return names;
}

INSTANTIATE_TEST_SUITE_P(Kernels, Rounding, ::testing::ValuesIn(kernels_and_reference()),
                         [](const auto& instance) { return instance.param; });

TEST(StateQuantization, PreservesTheAdamUpdateOverManyOrdersOfMagnitudeAndKeepsZeros) {
  ops::RandomInputs random({at::kFloat, at::kFloat, false});
  for (const auto& [rows, columns] : {std::pair<int64_t, int64_t>{256, 301}, {77, 1000}}) {
    const Tensor variance =
        (random.normal_fp32({rows, 1}, 5) + random.normal_fp32({1, columns}, 2) +
         random.normal_fp32({rows, columns}, 0.5) - 20)
            .exp();
    variance[2].zero_();
    variance.select(1, 4).zero_();
    const optim::MomentRows exact{random.normal_fp32({rows, columns}, 0.2) * variance.sqrt(),
                                  variance};
    const auto step = [](const optim::MomentRows& m) {
      return m.exp_avg / (m.exp_avg_sq.sqrt() + 1e-30);
    };
    // On a normal distribution, the least error of 2 levels is 0.60, and of 8 even ones 0.19.
    for (const auto& [quantizer, tolerance] :
         {std::pair{optim::MomentQuantizer{1, 2}, 0.65}, {{3, 2}, 0.3}, {{8, 8}, 0.03}}) {
      const Tensor bytes = quantizer.pack(exact);
      ASSERT_EQ(bytes.numel(), quantizer.bytes(rows, columns));
      const optim::MomentRows back = quantizer.unpack(bytes, rows, columns);
      EXPECT_LT(distance(step(back), step(exact)), tolerance);
      EXPECT_LT(mean_of(((back.exp_avg_sq + 1e-37) / (variance + 1e-37)).log().abs()),
                quantizer.exp_avg_sq_bits < 8 ? 0.45 : 0.045);
      EXPECT_TRUE(back.exp_avg_sq.eq(0).equal(variance.eq(0)));
      EXPECT_TRUE(back.exp_avg.eq(0).equal(variance.eq(0)));
    }
  }
}

TEST(StateQuantization, KeepsBf16WeightsExactAndApproximatesTheirRemainders) {
  ops::RandomInputs random({at::kBFloat16, at::kFloat, false});
  const Tensor start = random.normal_fp32({200, 333}, 0.2);
  start[3].zero_();
  // Early in a run and late, when every weight has passed many bf16 values.
  for (const double moved : {1e-5, 1e-2}) {
    const Tensor weights = start + random.normal_fp32({200, 333}, moved) * start.ne(0);
    const Tensor nearest = ops::nearest_bf16(weights);
    const Tensor remainder = weights - nearest;
    for (const auto& [bits, tolerance] : {std::pair{2, 0.4}, {8, 0.03}}) {
      const optim::RemainderQuantizer quantizer{bits};
      const Tensor bytes = quantizer.pack(weights);
      ASSERT_EQ(bytes.numel(), quantizer.bytes(200, 333));
      const Tensor back = quantizer.unpack(bytes, nearest);
      EXPECT_TRUE(ops::nearest_bf16(back).equal(nearest));
      EXPECT_LT(distance(back - nearest, remainder), tolerance);
      EXPECT_NEAR(mean_of((back - nearest) * remainder) / mean_of(remainder.square()), 1, 0.03);
    }
  }
}

}  // namespace
}  // namespace burnish
