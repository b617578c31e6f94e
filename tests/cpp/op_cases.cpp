#include "op_cases.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/linear/linear.h"
#include "burnish/ops/optim/adamw.h"
#include "burnish/ops/optim/quantized_moment.h"
#include "burnish/ops/optim/stochastic_rounding.h"
#include "burnish/ops/pointwise/activation.h"
#include "burnish/ops/pointwise/norm.h"
#include "burnish/ops/pointwise/rope.h"

namespace burnish::testing {
namespace {

using Cases = std::vector<OpCase>;
using ops::RandomInputs;
using ops::Weight;

void add_matmuls(Cases& cases) {
  std::vector<std::array<int64_t, 3>> shapes{{1, 1, 1},   {3, 67, 95},    {4, 130, 64},
                                             {7, 65, 33}, {200, 450, 96}, {50, 70, 9001},
                                             {13, 16, 2}, {23, 37, 130},  {700, 17, 40}};
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const auto size = [&](uint64_t axis) {
      return static_cast<int64_t>(1 + Hash().add(seed).add(axis).value() % 160);
    };
    shapes.push_back({size(0), size(1), size(2)});
  }
  for (const auto& shape : shapes) {
    cases.push_back(
        {formatted("matmul_{}x{}x{}", shape[0], shape[1], shape[2]),
         [shape](const OpTestCase& test_case) {
           const auto [m, n, k] = shape;
           RandomInputs inputs(test_case);
           Tensors results;
           for (int layout = 0; layout < 4; ++layout) {
             // Views into larger tensors, whose margins must be neither read nor written.
             const Tensor a = layout / 2 == 1 ? inputs.normal({k, m + 3}).narrow(1, 1, m).t()
                                              : inputs.normal({m, k + 2 + layout}).narrow(1, 1, k);
             const Tensor b = layout % 2 == 1 ? inputs.normal({n, k + 1}).narrow(1, 0, k).t()
                                              : inputs.normal({k, n});
             for (const Tensor& sum : {inputs.normal({m, n + 5}), inputs.normal_fp32({m, n + 5})}) {
               ops::gemm_into(sum.narrow(1, 2, n), a, b, {inputs.normal_fp32({n}), 0.5, true});
               results.push_back(sum);
             }
             results.push_back(ops::gemm(a, b));
           }
           return results;
         },
         1, 1});
  }
}

void add_linears(Cases& cases) {
  for (const double dropout : {-1.0, 0.0, 0.3}) {
    cases.push_back({dropout < 0 ? "linear" : formatted("lora_dropout{}", dropout * 10),
                     [=](const OpTestCase& test_case) {
                       RandomInputs inputs(test_case);
                       const Tensor x = inputs.input(inputs.normal({45, 38}));
                       ops::LinearWeights weights{inputs.weight(inputs.normal({75, 38})),
                                                  inputs.weight(inputs.normal_fp32({75}))};
                       for (const int64_t offset : {0, 51}) {
                         if (dropout < 0) break;
                         weights.adapters.push_back({offset, inputs.weight(inputs.normal({5, 38})),
                                                     inputs.weight(inputs.normal({21, 5})), 0.5,
                                                     inputs.dropout(dropout, 45)});
                       }
                       return inputs.backward_and_collect({ops::linear(x, weights)});
                     },
                     dropout < 0 ? 1 : 4});
  }
  for (const int64_t cols : {101, 104}) {
    cases.push_back({formatted("dropout_{}", cols), [=](const OpTestCase& test_case) {
                       RandomInputs inputs(test_case);
                       const Tensor x = inputs.input(inputs.normal({700, cols}));
                       const Tensor sum = inputs.normal({700, cols});
                       ops::add_dropout(sum, x.detach(), inputs.dropout(0.5, 700));
                       return inputs.backward_and_collect(
                           {ops::dropout(x, inputs.dropout(0.25, 700)), sum});
                     }});
  }
}

void add_norms(Cases& cases) {
  // On a GPU these cover: part of a warp per row, several warps per row, more rows than blocks, and
  // a loop along the row.
  for (const auto& shape : std::vector<std::array<int64_t, 2>>{
           {150, 5}, {70, 577}, {77, 64}, {35, 584}, {1030, 131}, {3, 4104}}) {
    const int64_t rows = shape[0];
    const int64_t cols = shape[1];
    for (const bool subtract_mean : {false, true}) {
      for (const std::string residual_kind : {"alone", "fp32", "compute_dtype"}) {
        cases.push_back(
            {formatted("{}_{}_{}", subtract_mean ? "layer_norm" : "rms_norm", cols, residual_kind),
             [=](const OpTestCase& test_case) {
               RandomInputs inputs(test_case);
               const Tensor residual = inputs.input(residual_kind == "compute_dtype"
                                                        ? inputs.normal({rows, cols})
                                                        : inputs.normal_fp32({rows, cols}) + 3);
               const Tensor delta =
                   residual_kind == "alone" ? Tensor() : inputs.input(inputs.normal({rows, cols}));
               const ops::NormWeights weights{
                   inputs.weight(inputs.normal_fp32({cols})),
                   subtract_mean ? inputs.weight(inputs.normal_fp32({cols})) : Weight{},
                   subtract_mean, 1e-2};
               const ops::NormOutput out = ops::add_norm(residual, delta, weights, test_case.dtype);
               return inputs.backward_and_collect({out.sum, out.y});
             },
             residual_kind == "compute_dtype" ? 3 : 1});
      }
    }
  }
  for (const int64_t dim : {18, 32}) {
    cases.push_back({formatted("qk_norm_{}", dim), [=](const OpTestCase& test_case) {
                       RandomInputs inputs(test_case);
                       const Tensor qkv = inputs.input(inputs.normal({37, 10 * dim}));
                       const ops::NormWeights query{
                           .weight = inputs.weight(inputs.normal_fp32({dim})), .eps = 1e-6};
                       const ops::NormWeights key{
                           .weight = inputs.weight(inputs.normal_fp32({dim})), .eps = 1e-6};
                       return inputs.backward_and_collect({ops::qk_norm(qkv, 6, query, key)});
                     }});
  }
}

void add_pointwise(Cases& cases) {
  for (const int64_t dim : {6, 64, 82}) {
    cases.push_back({formatted("rope_{}", dim), [=](const OpTestCase& test_case) {
                       RandomInputs inputs(test_case);
                       const Tensor angles = inputs.normal_fp32({150, dim / 2}, 3);
                       return inputs.backward_and_collect(
                           {ops::rope(inputs.input(inputs.normal({150, 5 * dim})),
                                      at::cat({angles.cos(), angles.sin()}, 1), 4)});
                     }});
  }
  for (const bool interleaved : {false, true}) {
    for (const int64_t dim : {55, 64}) {
      const int64_t pairs = dim / 2 - (dim % 2 == 0 ? 8 : 6);
      const ops::RopeLayout layout{dim, 8 + dim % 2, interleaved};
      cases.push_back({formatted("rope_part_{}_interleaved{:d}", dim, interleaved),
                       [=](const OpTestCase& test_case) {
                         RandomInputs inputs(test_case);
                         const Tensor angles = inputs.normal_fp32({50, pairs}, 3);
                         return inputs.backward_and_collect(
                             {ops::rope(inputs.input(inputs.normal({50, 3 * dim})),
                                        at::cat({angles.cos(), angles.sin()}, 1), 2, layout)});
                       }});
    }
  }
  using enum ops::Activation;
  for (const auto function : {kSilu, kGeluTanh, kGelu, kRelu, kQuickGelu}) {
    for (const bool gated : {false, true}) {
      for (const double stddev : {1, 50}) {
        const int64_t cols = stddev == 1 ? 374 : 400;
        cases.push_back({formatted("activation{}_gated{:d}_stddev{}", static_cast<int>(function),
                                   gated, stddev),
                         [=](const OpTestCase& test_case) {
                           RandomInputs inputs(test_case);
                           return inputs.backward_and_collect({ops::activation(
                               inputs.input(inputs.normal({190, cols}, stddev)), function, gated)});
                         }});
      }
    }
  }
}

void add_optimizer(Cases& cases) {
  for (const int64_t offset : {0, 1}) {
    cases.push_back({formatted("adamw_offset{}", offset),
                     [=](const OpTestCase& test_case) {
                       constexpr int64_t kCount = 270'007;
                       RandomInputs inputs(test_case);
                       const auto zeros = [&] {
                         return inputs.normal_fp32({kCount + offset}).zero_().slice(0, offset);
                       };
                       const Tensor start = inputs.normal_fp32({kCount}) / 3;
                       const auto buffers = ops::AdamWBuffers::from_fp32(start, test_case.dtype,
                                                                         zeros(), zeros(), zeros());
                       Tensors results;
                       for (const double scale : {0.7, double{NAN}, 1.0}) {
                         buffers.grad.add_(inputs.normal_fp32({kCount}));
                         results.push_back(inputs.normal_fp32({1}, 1e4));
                         ops::add_sum_of_squares(results.back(), buffers.grad);
                         ops::adamw(buffers, {0.99F, 0.9F, 0.95F, 0.1F, 0.05F, 0.1F, 1.3F, 1e-3F},
                                    inputs.normal_fp32({1}).fill_(scale));
                       }
                       const Tensor weight = buffers.weight.read();
                       const Tensor stale = test_case.dtype == at::kHalf
                                                ? buffers.weight.value - weight.to(at::kHalf)
                                                : weight * 0;
                       results.insert(results.end(), {weight - start, buffers.exp_avg,
                                                      buffers.exp_avg_sq, buffers.grad, stale});
                       return results;
                     },
                     0});
  }
}

void add_sums(Cases& cases) {
  for (const int64_t count : {1, 2047, 2'200'003}) {
    cases.push_back({formatted("sum_of_squares_{}", count),
                     [=](const OpTestCase& test_case) {
                       RandomInputs inputs(test_case);
                       const Tensor total = inputs.normal_fp32({1});
                       ops::add_sum_of_squares(total, inputs.normal({count}));
                       return Tensors{total};
                     },
                     0});
  }
  for (const int64_t rows : {1, 127, 4200}) {
    cases.push_back({formatted("column_sum_{}", rows),
                     [=](const OpTestCase& test_case) {
                       RandomInputs inputs(test_case);
                       Tensors sums{inputs.normal_fp32({21}), inputs.normal_fp32({72})};
                       for (const Tensor& sum : sums) {
                         ops::add_column_sums(sum, inputs.normal({rows, sum.numel()}));
                       }
                       return sums;
                     },
                     0});
  }
}

void add_roundings(Cases& cases) {
  for (const int64_t count : {5, 4096, 70'001}) {
    cases.push_back({formatted("stochastic_add_{}", count),
                     [=](const OpTestCase& test_case) {
                       RandomInputs inputs(test_case);
                       const Tensor sum = inputs.normal_fp32({count}).to(at::kBFloat16);
                       for (const uint32_t seed : {0U, 0xfffffff0U})
                         ops::stochastic_add(sum, inputs.normal_fp32({count}) / 30, seed);
                       return Tensors{sum};
                     },
                     0});
  }
  for (const bool second_moment : {false, true}) {
    cases.push_back({formatted("quantized_moment_second{:d}", second_moment),
                     [=](const OpTestCase& test_case) {
                       constexpr int64_t kBlocks = 1031;
                       RandomInputs inputs(test_case);
                       const ops::QuantizedMoment start{inputs.ids(kBlocks * ops::kMomentBlock, 127)
                                                            .mul(second_moment ? 2 : 1)
                                                            .to(at::kByte),
                                                        inputs.normal_fp32({kBlocks}).square(),
                                                        second_moment};
                       start.data.view({kBlocks, -1}).select(1, 7).fill_(second_moment ? 255 : 129);
                       start.scales[3].zero_();
                       const Tensor values = ops::dequantize_moment(start);
                       const ops::QuantizedMoment again{
                           start.data.clone().zero_(), start.scales.clone().zero_(), second_moment};
                       ops::quantize_moment(again, values, 9);
                       return Tensors{values, again.data, again.scales};
                     },
                     0});
  }
}

}  // namespace

std::vector<OpCase> op_cases() {
  Cases cases;
  for (const auto add : {add_matmuls, add_linears, add_norms, add_pointwise, add_attention_cases,
                         add_loss_cases, add_optimizer, add_sums, add_roundings}) {
    add(cases);
  }
  return cases;
}

}  // namespace burnish::testing
