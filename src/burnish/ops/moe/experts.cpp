// Choices are sorted by expert. On a CPU a thread then takes one expert from start to end, so its
// rows stay in that core's cache and no GEMM waits for another thread. The router's weight goes on
// the narrow side of the second GEMM, so only the first GEMM's result is saved.

#include "burnish/ops/moe/experts.h"

#include <algorithm>
#include <numeric>

#include "burnish/kernels/cpu/threads.h"
#include "burnish/ops/linear/linear.h"
#include "burnish/ops/optim/stochastic_rounding.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

/// A slot is a choice of an expert that is here. An expert's slots are adjacent.
struct Slots {
  std::vector<int64_t> starts;  // [experts + 1]
  Tensor choices;               // for each slot, its place among all choices
  Tensor tokens;
  Tensor of_choices;  // [tokens, k], or -1

  Slots(const Tensor& chosen, const ExpertWeights& stack) : starts(stack.count + 1) {
    const Tensor host = chosen.cpu().contiguous();
    const std::span ids(data<int64_t>(host), host.numel());
    const auto is_here = [&](int64_t id) {
      return id >= stack.first && id < stack.first + stack.count;
    };
    for (const int64_t id : ids) {
      if (is_here(id)) ++starts[id - stack.first + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int64_t> next = starts;
    std::vector<int64_t> places(starts.back());
    std::vector<int64_t> slots(ids.size(), -1);
    for (int64_t choice = 0; choice < std::ssize(ids); ++choice) {
      if (!is_here(ids[choice])) continue;
      slots[choice] = next[ids[choice] - stack.first]++;
      places[slots[choice]] = choice;
    }
    choices = to_tensor(places, chosen.device());
    tokens = choices.div(chosen.size(1), "floor");
    of_choices = to_tensor(slots, chosen.device()).view(chosen.sizes());
  }

  [[nodiscard]] int64_t size_of(int64_t expert) const {
    return starts[expert + 1] - starts[expert];
  }
  /// An undefined tensor stays so.
  [[nodiscard]] Tensor of(int64_t expert, const Tensor& all) const {
    return all.defined() ? all.narrow(0, starts[expert], size_of(expert)) : all;
  }

  /// For the experts that have any slot, the busiest first.
  void for_each_expert(const std::function<void(int64_t)>& body) const {
    std::vector<int64_t> order(starts.size() - 1);
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](int64_t expert) { return size_of(expert) == 0; });
    std::ranges::stable_sort(order, std::greater{},
                             [&](int64_t expert) { return size_of(expert); });
    // Where one expert would keep the other threads waiting, all work on each together.
    const bool apart = choices.is_cpu() && !order.empty() &&
                       2 * size_of(order[0]) * kernels::cpu::thread_count() <= starts.back();
    if (apart)
      return kernels::cpu::for_each_task(std::ssize(order), [&](int64_t i) { body(order[i]); });
    for (const int64_t expert : order) body(expert);
  }
};

/// A stacked layer as its experts compute with it.
class Stack {
 public:
  Stack(const StackedLinear& layer, const ExpertWeights& all, at::ScalarType type)
      : weight_(layer.weight),
        coded_(layer.quantized),
        bias_(layer.bias),
        scale_(layer.scale),
        count_(all.count),
        transposed_(all.transposed),
        fp8_(all.fp8) {
    if (!layer.lora_a.defined()) return;
    down_.value = layer.lora_a.tensor_data().to(type).contiguous();
    up_.value = layer.lora_b.tensor_data().to(type).contiguous();
  }

  [[nodiscard]] int64_t outputs() const {
    const auto size = [&](int64_t dim) {
      return coded_ ? coded_->size(dim) : weight_.value.size(dim);
    };
    return transposed_ ? size(1) : size(0) / count_;
  }
  [[nodiscard]] bool needs_input() const {
    return weight_.requires_grad() || down_.value.defined();
  }

  /// Comes before the backward pass, and returns the adapter's two gradients.
  Tensors open_gradients() {
    if (weight_.rounding != nullptr && weight_.requires_grad())
      seed_ = weight_.rounding->next_seed();
    for (Weight* half : {&down_, &up_}) {
      if (half->value.defined())
        half->grad = zeros(half->value.sizes(), half->value.options().dtype(at::kFloat));
    }
    return {down_.grad, up_.grad};
  }

  [[nodiscard]] Tensors forward(int64_t expert, const Tensor& y, const Tensor& x) const {
    return linear_forward(y, x, of(expert));
  }

  void backward(int64_t expert, const Tensor& grad_x, const Tensor& grad_y, const Tensor& x,
                const Tensors& narrows) const {
    // Each expert has its own draws, whichever thread comes to it when.
    StochasticRounding dither(Hash().add(seed_).add(expert).value());
    LinearWeights weights = of(expert);
    if (weight_.rounding != nullptr) weights.weight.rounding = &dither;
    linear_backward(grad_x, grad_y, x, narrows, weights);
  }

 private:
  [[nodiscard]] LinearWeights of(int64_t expert) const {
    const auto part = [&](const Weight& all, const auto& shape) {
      const auto cut = [&](const Tensor& rows) {
        if (!rows.defined()) return rows;
        return shape(rows.narrow(0, expert * (rows.size(0) / count_), rows.size(0) / count_));
      };
      return Weight{cut(all.value), cut(all.grad)};
    };
    const auto matrix = [&](const Tensor& rows) { return transposed_ ? rows.t() : rows; };
    const auto only = [](const Tensor& rows) { return rows.squeeze(0); };
    LinearWeights weights{
        part(weight_, matrix), part(bias_, [](const Tensor& rows) { return rows; }), {}, fp8_};
    if (coded_)
      weights.quantized =
          coded_->narrow(expert * (coded_->size(0) / count_), coded_->size(0) / count_);
    weights.quantized_transposed = transposed_;
    if (down_.value.defined())
      weights.adapters.push_back({0, part(down_, only), part(up_, only), scale_});
    return weights;
  }

  Weight weight_;
  std::optional<QuantizedMatrix> coded_;
  Weight bias_;
  Weight down_;
  Weight up_;
  double scale_;
  int64_t count_;
  bool transposed_;
  Fp8 fp8_;
  uint32_t seed_ = 0;
};

/// Moves a row's elements between two runs and taking turns.
Tensor regrouped(const Tensor& x, bool into_halves) {
  return (into_halves ? x.unflatten(1, {-1, 2}) : x.unflatten(1, {2, -1}))
      .mT()
      .contiguous()
      .flatten(1);
}

class Mixture {
 public:
  Mixture(const Tensor& x, const Tensor& chosen, const Tensor& weights, const ExpertWeights& stack,
          Tensor kept = {})
      : kept_(std::move(kept)),
        x_(with_dense_rows(x.tensor_data())),
        slots_(chosen, stack),
        scales_(weights.tensor_data().flatten().index_select(0, slots_.choices)),
        in_(stack.gate_up, stack, x.scalar_type()),
        out_(stack.down, stack, x.scalar_type()),
        gate_(stack.gate),
        interleaved_(stack.interleaved),
        saved_(stack.count) {}

  Tensor forward(bool value_wanted, bool saves) {
    const Tensor results = value_wanted ? by_slot() : Tensor();
    slots_.for_each_expert([&](int64_t expert) {
      Saved own{kept_.defined() ? slots_.of(expert, kept_)
                                : empty({slots_.size_of(expert), in_.outputs()}, x_.options())};
      own.in_narrows =
          in_.forward(expert, own.gated, gather_rows(x_, slots_.of(expert, slots_.tokens)));
      if (interleaved_) own.gated = regrouped(own.gated, true);
      own.out_narrows = out_.forward(expert, slots_.of(expert, results), inner(expert, own));
      if (saves) saved_[expert] = std::move(own);
    });
    return value_wanted ? sum_rows(results, slots_.of_choices) : empty(x_.sizes(), x_.options());
  }

  /// The gradients of x, the weights, and the adapters' four parts.
  Tensors backward(const Tensor& grad_y, bool x_wants_grad) {
    const Tensors in_grads = in_.open_gradients();
    const Tensors out_grads = out_.open_gradients();
    const Tensor grad_rows = x_wants_grad ? by_slot() : Tensor();
    const Tensor grad_scales = empty(scales_.sizes(), scales_.options());
    slots_.for_each_expert([&](int64_t expert) {
      const Saved own =
          kept_.defined() ? Saved{slots_.of(expert, kept_)} : std::move(saved_[expert]);
      const Tensor tokens = slots_.of(expert, slots_.tokens);
      const Tensor grad_inner = empty({tokens.numel(), in_.outputs() / 2}, x_.options());
      out_.backward(expert, grad_inner, gather_rows(grad_y, tokens),
                    out_.needs_input() ? inner(expert, own) : Tensor(), own.out_narrows);
      Tensor grad = gate_backward(own.gated, slots_.of(expert, scales_), gate_, grad_inner,
                                  slots_.of(expert, grad_scales));
      if (interleaved_) grad = regrouped(grad, false);
      in_.backward(expert, slots_.of(expert, grad_rows), grad,
                   in_.needs_input() ? gather_rows(x_, tokens) : Tensor(), own.in_narrows);
    });
    const Tensor grad_weights = zeros(slots_.of_choices.sizes(), scales_.options());
    grad_weights.flatten().index_copy_(0, slots_.choices, grad_scales);
    return {x_wants_grad ? sum_rows(grad_rows, slots_.of_choices) : Tensor(),
            grad_weights,
            in_grads[0],
            in_grads[1],
            out_grads[0],
            out_grads[1]};
  }

 private:
  struct Saved {
    Tensor gated;
    Tensors in_narrows;
    Tensors out_narrows;
  };

  [[nodiscard]] Tensor by_slot() const {
    return empty({scales_.numel(), x_.size(1)}, x_.options());
  }
  [[nodiscard]] Tensor inner(int64_t expert, const Saved& own) const {
    return gate_forward(own.gated, slots_.of(expert, scales_), gate_);
  }

  Tensor kept_;  // if defined, the caller's room for all that is saved
  Tensor x_;
  Slots slots_;
  Tensor scales_;
  Stack in_;
  Stack out_;
  GateOptions gate_;
  bool interleaved_;
  std::vector<Saved> saved_;
};

}  // namespace

Tensor experts(const Tensor& x, const Tensor& chosen, const Tensor& weights,
               const ExpertWeights& stack, bool value_wanted) {
  expect_shape("experts: chosen", chosen, {x.size(0), -1});
  expect_shape("experts: weights", weights, chosen.sizes());
  const auto mixture = std::make_shared<Mixture>(x, chosen, weights, stack);
  return record({x, weights, stack.gate_up.lora_a, stack.gate_up.lora_b, stack.down.lora_a,
                 stack.down.lora_b},
                {mixture->forward(value_wanted, c10::GradMode::is_enabled())},
                stack.gate_up.weight.requires_grad(),
                [mixture, wanted = x.requires_grad()](const Tensors& grads) {
                  return mixture->backward(with_dense_rows(grads[0]), wanted);
                })[0];
}

Tensor experts_forward(const Tensor& x, const Tensor& chosen, const Tensor& weights,
                       const ExpertWeights& stack, const Tensor& kept) {
  return Mixture(x, chosen, weights, stack, kept).forward(true, false);
}

Tensors experts_backward(const Tensor& x, const Tensor& chosen, const Tensor& weights,
                         const ExpertWeights& stack, const Tensor& kept, const Tensor& grad_y) {
  const Tensors grads =
      Mixture(x, chosen, weights, stack, kept).backward(with_dense_rows(grad_y), true);
  return {grads[0], grads[1]};
}

}  // namespace burnish::ops
