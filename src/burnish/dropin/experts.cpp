#include "burnish/ops/moe/experts.h"

#include <tuple>

#include "burnish/dropin/support.h"
#include "burnish/ops/runtime/operands.h"

namespace burnish::dropin {
namespace {

using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

ops::ExpertWeights stacks_of(const Tensor& x, const ops::Weight& in, const ops::Weight& out,
                             double limit) {
  const auto flat = [&](const ops::Weight& stack) {
    return ops::Weight{cast(stack.value.contiguous(), x.scalar_type()).flatten(0, 1),
                       stack.requires_grad() ? stack.grad.flatten(0, 1) : Tensor()};
  };
  ops::ExpertWeights stack{.count = in.value.size(0), .gate_up = {flat(in)}, .down = {flat(out)}};
  if (limit > 0) stack.gate.limit = limit;
  return stack;
}

std::tuple<Tensor, Tensor> experts_kernel(const Tensor& x, const Tensor& chosen,
                                          const Tensor& weights, const Tensor& in,
                                          const Tensor& out, double limit) {
  // Zeroed, since an index may name no expert.
  const Tensor activations = ops::zeros({chosen.numel(), in.size(1)}, x.options());
  return {ops::experts_forward(x, chosen, weights, stacks_of(x, {in}, {out}, limit), activations),
          activations};
}

std::tuple<Tensor, Tensor> experts_shapes(const Tensor& x, const Tensor& chosen,
                                          const Tensor& /*weights*/, const Tensor& in,
                                          const Tensor& /*out*/, double /*limit*/) {
  return {shaped_like(x), x.new_empty_symint({chosen.sym_numel(), in.sym_size(1)})};
}

Four experts_grad_kernel(const Tensor& x, const Tensor& chosen, const Tensor& weights,
                         const Tensor& in, const Tensor& out, const Tensor& activations,
                         const Tensor& grad_y, double limit, bool trainable) {
  const auto with_gradient = [&](const Tensor& stack) {
    return ops::Weight{stack, trainable ? ops::zeros(stack.sizes(), stack.options()) : Tensor()};
  };
  const ops::Weight first = with_gradient(in);
  const ops::Weight second = with_gradient(out);
  const Tensors grads = ops::experts_backward(
      x, chosen, weights, stacks_of(x, first, second, limit), activations, grad_y);
  return {grads[0], grads[1], or_placeholder(first.grad, in), or_placeholder(second.grad, out)};
}

Four experts_grad_shapes(const Tensor& x, const Tensor& /*chosen*/, const Tensor& weights,
                         const Tensor& in, const Tensor& out, const Tensor& /*activations*/,
                         const Tensor& /*grad_y*/, double /*limit*/, bool trainable) {
  return {shaped_like(x), shaped_like(weights), shaped_like(in, trainable),
          shaped_like(out, trainable)};
}

Tensor experts(const Tensor& x, const Tensor& chosen, const Tensor& weights, const Tensor& in,
               const Tensor& out, double limit) {
  TORCH_CHECK_VALUE(
      x.dim() == 2 && in.dim() == 3 && out.dim() == 3 && chosen.dim() == 2 &&
          chosen.sym_sizes() == weights.sym_sizes() && chosen.sym_size(0) == x.sym_size(0) &&
          in.sym_size(0) == out.sym_size(0) && in.sym_size(1) == 2 * out.sym_size(2) &&
          in.sym_size(2) == x.sym_size(1) && out.sym_size(1) == x.sym_size(1),
      "experts: x must be [tokens, hidden_size], chosen and weights [tokens, k], gate_up [experts, "
      "2 * intermediate_size, hidden_size] and down [experts, hidden_size, intermediate_size]");
  const AutocastOff autocast(x);
  const Tensor rows = x.to(autocast.dtype());
  const Tensor ids = chosen.to(at::kLong);
  const Tensor routing_weights = weights.to(at::kFloat);
  const Tensors found = call("burnish::_experts", {rows, ids, routing_weights, in, out, limit});
  const bool trainable = needs_grad(in) || needs_grad(out);
  return differentiable({rows, routing_weights, in, out}, {found[0]},
                        {rows, ids, routing_weights, in, out, found[1]},
                        [=](const Tensors& saved, const Tensors& grads) {
                          std::vector<c10::IValue> arguments(saved.begin(), saved.end());
                          arguments.insert(arguments.end(), {grads[0], limit, trainable});
                          Tensors all = call("burnish::_experts_grad", std::move(arguments));
                          if (!trainable) all[2] = all[3] = Tensor();
                          return all;
                        })[0]
      .to(x.dtype());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(burnish, library) {
  define(library,
         "experts(Tensor x, Tensor chosen, Tensor weights, Tensor gate_up, Tensor down, float "
         "limit=0.0) -> Tensor",
         experts);
  define_private(library,
                 "_experts(Tensor x, Tensor chosen, Tensor weights, Tensor gate_up, Tensor down, "
                 "float limit) -> (Tensor, Tensor)",
                 experts_kernel, experts_shapes, true);
  define_private(library,
                 "_experts_grad(Tensor x, Tensor chosen, Tensor weights, Tensor gate_up, Tensor "
                 "down, Tensor kept, "
                 "Tensor grad_y, float limit, bool trains) -> (Tensor, Tensor, Tensor, Tensor)",
                 experts_grad_kernel, experts_grad_shapes, true);
}

}  // namespace burnish::dropin
