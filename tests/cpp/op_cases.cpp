#include "op_cases.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>

#include <array>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/data/batch.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/adamw.h"
#include "burnish/ops/attention.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/cross_entropy.h"
#include "burnish/ops/gemm.h"
#include "burnish/ops/linear.h"
#include "burnish/ops/norm.h"
#include "burnish/ops/rope.h"

namespace burnish::testing {
namespace {

using Cases = std::vector<OpCase>;
using ops::Weight;

/// Seeded inputs, which remembers those that get gradients.
class Draws {
 public:
  explicit Draws(const Trial& trial)
      : trial_(trial), generator_(at::detail::createCPUGenerator(7)) {}

  Tensor wide(at::IntArrayRef shape, double spread = 1) {
    return ops::empty(shape, at::kFloat)
        .normal_(0, spread, generator_)
        .to(trial_.precision)
        .to(at::kFloat);
  }
  Tensor value(at::IntArrayRef shape, double spread = 1) {
    return wide(shape, spread).to(trial_.type);
  }
  Tensor ids(int64_t count, int64_t below) {
    return ops::empty({count}, at::kLong).random_(below, generator_);
  }
  Tensor input(const Tensor& tensor) { return inputs_.emplace_back(tensor.requires_grad_()); }
  /// Its gradient starts from something, to show that it is added to.
  Weight weight(const Tensor& tensor) {
    return {tensor, sums_.emplace_back(wide(tensor.sizes(), 0.1))};
  }
  ops::Dropout dropout(double probability, int64_t tokens) {
    return {probability, (ids(tokens, int64_t{1} << 32) - (int64_t{1} << 31)).to(at::kInt),
            0xfedcba98};
  }

  /// Sends random gradients back, and returns the outputs and all gradients.
  Tensors finish(Tensors outputs) {
    Tensors upstream;
    for (const Tensor& output : outputs)
      upstream.push_back(wide(output.sizes()).to(output.dtype()));
    ops::backward(outputs, upstream);
    for (const Tensor& input : inputs_) outputs.push_back(input.grad());
    outputs.insert(outputs.end(), sums_.begin(), sums_.end());
    return outputs;
  }

 private:
  Trial trial_;
  at::Generator generator_;
  Tensors inputs_;
  Tensors sums_;
};

void add_matmuls(Cases& cases) {
  std::vector<std::array<int64_t, 3>> shapes{{1, 1, 1},   {3, 67, 95},    {4, 130, 64},
                                             {7, 65, 33}, {200, 450, 96}, {50, 70, 9001},
                                             {13, 16, 2}, {700, 17, 40}};
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const auto size = [&](uint64_t axis) {
      return static_cast<int64_t>(1 + Hash().add(seed).add(axis).value() % 160);
    };
    shapes.push_back({size(0), size(1), size(2)});
  }
  for (const auto& shape : shapes) {
    cases.push_back(
        {formatted("matmul_{}x{}x{}", shape[0], shape[1], shape[2]), [shape](const Trial& trial) {
           const auto [m, n, k] = shape;
           Draws draws(trial);
           Tensors results;
           for (int layout = 0; layout < 4; ++layout) {
             // Views into wider tensors, whose margins must be neither read nor written.
             const Tensor a = layout / 2 == 1 ? draws.value({k, m + 3}).narrow(1, 1, m).t()
                                              : draws.value({m, k + 2 + layout}).narrow(1, 1, k);
             const Tensor b = layout % 2 == 1 ? draws.value({n, k + 1}).narrow(1, 0, k).t()
                                              : draws.value({k, n});
             for (const Tensor& sum : {draws.value({m, n + 5}), draws.wide({m, n + 5})}) {
               ops::gemm_into(sum.narrow(1, 2, n), a, b, {draws.wide({n}), 0.5, true});
               results.push_back(sum);
             }
             results.push_back(ops::gemm(a, b));
           }
           return results;
         }});
  }
}

void add_linears(Cases& cases) {
  for (const double dropout : {-1.0, 0.0, 0.3}) {
    cases.push_back({dropout < 0 ? "linear" : formatted("lora_dropout{}", dropout * 10),
                     [=](const Trial& trial) {
                       Draws draws(trial);
                       const Tensor x = draws.input(draws.value({45, 38}));
                       ops::LinearWeights weights{draws.weight(draws.value({75, 38})),
                                                  draws.weight(draws.wide({75}))};
                       for (const int64_t offset : {0, 51}) {
                         if (dropout < 0) break;
                         weights.adapters.push_back({offset, draws.weight(draws.value({5, 38})),
                                                     draws.weight(draws.value({21, 5})), 0.5,
                                                     draws.dropout(dropout, 45)});
                       }
                       return draws.finish({ops::linear(x, weights)});
                     },
                     dropout < 0 ? 1 : 4});
  }
  cases.push_back({"dropout", [](const Trial& trial) {
                     Draws draws(trial);
                     const Tensor x = draws.input(draws.value({700, 101}));
                     return draws.finish({ops::dropout(x, draws.dropout(0.25, 700))});
                   }});
}

void add_norms(Cases& cases) {
  for (const int64_t width : {5, 577}) {
    for (const bool centred : {false, true}) {
      for (const std::string stream_kind : {"alone", "wide", "narrow"}) {
        cases.push_back(
            {formatted("{}_{}_{}", centred ? "layer_norm" : "rms_norm", width, stream_kind),
             [=](const Trial& trial) {
               Draws draws(trial);
               const Tensor stream =
                   draws.input(stream_kind == "narrow" ? draws.value({150, width})
                                                       : draws.wide({150, width}) + 3);
               const Tensor delta =
                   stream_kind == "alone" ? Tensor() : draws.input(draws.value({150, width}));
               const ops::NormWeights weights{
                   draws.weight(draws.wide({width})),
                   centred ? draws.weight(draws.wide({width})) : Weight{}, centred, 1e-2};
               const ops::Normed out = ops::add_norm(stream, delta, weights, trial.type);
               return draws.finish({out.sum, out.y});
             },
             stream_kind == "narrow" ? 3 : 1});
      }
    }
  }
  cases.push_back(
      {"head_norm", [](const Trial& trial) {
         Draws draws(trial);
         const Tensor qkv = draws.input(draws.value({37, 180}));
         const ops::NormWeights query{.weight = draws.weight(draws.wide({18})), .eps = 1e-6};
         const ops::NormWeights key{.weight = draws.weight(draws.wide({18})), .eps = 1e-6};
         return draws.finish({ops::head_norm(qkv, 6, query, key)});
       }});
}

void add_pointwise(Cases& cases) {
  for (const int64_t dim : {6, 64, 82}) {
    cases.push_back({formatted("rope_{}", dim), [=](const Trial& trial) {
                       Draws draws(trial);
                       const Tensor turn = draws.wide({150, dim / 2}, 3);
                       return draws.finish({ops::rope(draws.input(draws.value({150, 5 * dim})),
                                                      at::cat({turn.cos(), turn.sin()}, 1), 4)});
                     }});
  }
  using enum ops::Activation;
  for (const auto function : {kSilu, kGeluTanh, kGelu, kRelu}) {
    for (const bool gated : {false, true}) {
      for (const double spread : {1, 50}) {
        cases.push_back({formatted("activation{}_gated{:d}_spread{}", static_cast<int>(function),
                                   gated, spread),
                         [=](const Trial& trial) {
                           Draws draws(trial);
                           return draws.finish({ops::activation(
                               draws.input(draws.value({190, 374}, spread)), function, gated)});
                         }});
      }
    }
  }
}

data::Intervals packed(const std::vector<int64_t>& lengths, int64_t window = 0) {
  data::Batch batch;
  for (const int64_t length : lengths) batch.append(std::vector<int32_t>(length));
  return window > 0 ? batch.within_window(window) : batch.visible;
}

/// Any intervals at all, some of them empty, so that some queries see nothing.
data::Intervals scattered(int64_t queries, int64_t keys, uint64_t seed) {
  data::Intervals visible;
  for (int64_t key = 0; key < keys; ++key) {
    const auto first = static_cast<int64_t>(Hash().add(seed).add(key / 3).value() % queries);
    const auto span = static_cast<int64_t>(Hash().add(key).add(seed).value() % (1 + seed * seed));
    visible.first.push_back(static_cast<int32_t>(first));
    visible.end.push_back(static_cast<int32_t>(std::min(first + span, queries)));
  }
  return visible;
}

ops::AttentionOptions attention_options(const data::Intervals& visible, int64_t heads,
                                        int64_t kv_heads, int64_t dim) {
  return {heads,
          kv_heads,
          dim,
          1.5 / std::sqrt(dim),
          {ops::to_tensor(visible.first, at::kCPU), ops::to_tensor(visible.end, at::kCPU)}};
}

void add_attention(Cases& cases) {
  const auto add = [&](const std::string& name, const data::Intervals& visible,
                       std::array<int64_t, 3> shape, double dropout = 0) {
    cases.push_back(
        {"attention_" + name,
         [=](const Trial& trial) {
           Draws draws(trial);
           const auto [heads, kv_heads, dim] = shape;
           const int64_t tokens = std::ssize(visible.first);
           ops::AttentionOptions options = attention_options(visible, heads, kv_heads, dim);
           options.dropout = draws.dropout(dropout, tokens);
           return draws.finish({ops::attention(
               draws.input(draws.value({tokens, (heads + 2 * kv_heads) * dim})), options)});
         },
         3});
  };
  add("one_token", packed({1, 2}), {1, 1, 2});
  add("long", packed({333}), {3, 1, 64});
  add("packed", packed({65, 1, 130, 17, 64, 2, 97}), {6, 2, 24});
  add("odd_width", packed({70, 31}), {2, 2, 13});
  add("wide_heads", packed({129}), {2, 1, 144});
  add("window", packed({260, 45}, 37), {4, 2, 16});
  add("dropout", packed({101, 60}), {4, 2, 16}, 0.2);
  data::Intervals shared = packed({70, 41, 88});  // a prompt, and two answers that both see it
  std::fill_n(shared.end.begin(), 70, 199);
  add("shared_prompt", shared, {2, 1, 32});
  for (const uint64_t seed : {2, 5, 13})
    add(formatted("scattered{}", seed), scattered(150, 150, seed), {2, 1, 10});

  for (const int64_t queries : {1, 3, 70}) {
    cases.push_back(
        {formatted("cached_attention_{}", queries),
         [=](const Trial& trial) {
           Draws draws(trial);
           const Tensor q = draws.value({queries, 96});
           return Tensors{ops::cached_attention(
               q, draws.value({211, 96}), attention_options(scattered(queries, 211, 4), 4, 2, 24))};
         },
         2});
  }
}

void add_losses(Cases& cases) {
  const std::vector<std::pair<std::string, ops::CrossEntropyOptions>> kinds{
      {"nll", {}}, {"smoothed", {.label_smoothing = 0.1}}, {"dft", {.scale_by_probability = true}}};
  for (const auto& kind : kinds) {
    const ops::CrossEntropyOptions options = kind.second;
    cases.push_back({"cross_entropy_" + kind.first, [=](const Trial& trial) {
                       Draws draws(trial);
                       const Tensor logits = draws.value({23, 3001}, 8);
                       const Tensor targets = draws.ids(23, 3001);
                       targets.slice(0, 0, 9).copy_(logits.argmax(1).slice(0, 0, 9));
                       const auto [scores, grad] = ops::cross_entropy_in_place(
                           logits, targets, draws.wide({23}), trial.type, options);
                       Tensors results = scores.unbind(1);
                       results.push_back(grad);
                       return results;
                     }});
    cases.push_back(
        {"linear_cross_entropy_" + kind.first,
         [=](const Trial& trial) {
           Draws draws(trial);
           const Tensor hidden = draws.value({41, 30});
           const Weight head = draws.weight(draws.value({203, 30}, 0.4));
           const Tensor targets = draws.ids(41, 203);
           // Each token has its own weight, some of them zero or negative.
           const Tensor weights = (draws.ids(41, 4) - 2).to(at::kFloat);
           const auto [scores, grad] =
               trial.twin
                   ? ops::linear_cross_entropy_plain(hidden, head, targets, weights, options)
                   : ops::linear_cross_entropy(hidden, head, targets, weights, options, 12000);
           return Tensors{scores, grad, head.grad};
         },
         2});
  }
}

void add_optimizer(Cases& cases) {
  cases.push_back(
      {"adamw",
       [](const Trial& trial) {
         constexpr int64_t kCount = 300'007;
         Draws draws(trial);
         const Tensor start = draws.wide({kCount}) / 3;
         const ops::AdamWBuffers buffers{
             {ops::empty({kCount}, trial.type),
              trial.type == at::kFloat ? Tensor() : ops::empty({kCount}, at::kShort)},
             ops::zeros({kCount}, at::kFloat),
             ops::zeros({kCount}, at::kFloat),
             ops::zeros({kCount}, at::kFloat)};
         buffers.weight.write(start);
         Tensors results;
         for (int step = 0; step < 3; ++step) {
           buffers.grad.add_(draws.wide({kCount}));
           results.push_back(ops::empty({1}, at::kFloat).fill_(ops::sum_of_squares(buffers.grad)));
           ops::adamw(buffers, {0.7F, 0.99F, 0.9F, 0.95F, 0.1F, 0.05F, 0.1F, 1.3F, 1e-3F});
         }
         results.insert(results.end(),
                        {buffers.weight.read() - start, buffers.mean, buffers.variance});
         return results;
       },
       0});
}

}  // namespace

std::vector<OpCase> op_cases() {
  Cases cases;
  for (const auto add : {add_matmuls, add_linears, add_norms, add_pointwise, add_attention,
                         add_losses, add_optimizer}) {
    add(cases);
  }
  return cases;
}

}  // namespace burnish::testing
