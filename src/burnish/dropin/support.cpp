#include "burnish/dropin/support.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/mul.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <utility>

#include "burnish/ops/runtime/operands.h"

namespace burnish::dropin {
namespace {

using torch::autograd::AutogradContext;

struct Closure : torch::CustomClassHolder {
  Tensors outputs;
  Tensors saved;
  Backward backward;
  std::vector<size_t> linked;  // the inputs that need a gradient
};

struct Fused : torch::autograd::Function<Fused> {
  static Tensors forward(AutogradContext* context, at::TensorList /*linked inputs*/,
                         const c10::intrusive_ptr<Closure>& closure) {
    context->set_materialize_grads(false);
    context->save_for_backward(std::exchange(closure->saved, {}));
    context->saved_data["step"] = c10::IValue::make_capsule(closure);
    return std::exchange(closure->outputs, {});
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const auto closure =
        c10::static_intrusive_pointer_cast<Closure>(context->saved_data["step"].toCapsule());
    Tensors needed(closure->linked.size() + 1);  // the last is for the closure
    if (std::ranges::none_of(grads, &Tensor::defined)) return needed;
    const Tensors saved = context->get_saved_variables();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensors all = closure->backward(saved, grads);
    for (size_t i = 0; i < closure->linked.size(); ++i) needed[i] = all.at(closure->linked[i]);
    // Under create_graph these would look constant, and a second derivative would silently be zero.
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "Burnish's fused ops have no second derivative. Use the model without them.");
    return needed;
  }
};

at::ScalarType autocast_dtype(const Tensor& input) {
  const at::DeviceType device = input.device().type();
  const bool casts = at::autocast::is_autocast_available(device) &&
                     at::autocast::is_autocast_enabled(device) && input.is_floating_point() &&
                     input.scalar_type() != at::kDouble;
  return casts ? at::autocast::get_autocast_dtype(device) : input.scalar_type();
}

}  // namespace

Tensor placeholder(const Tensor& like) { return like.new_empty({0}); }

Tensor or_placeholder(const Tensor& tensor, const Tensor& like) {
  return tensor.defined() ? tensor : placeholder(like);
}

Tensor shaped_like(const Tensor& like, bool needed, std::optional<at::ScalarType> dtype) {
  const auto options = like.options().dtype(dtype.value_or(like.scalar_type()));
  return needed ? like.new_empty_symint(like.sym_sizes(), options) : like.new_empty({0}, options);
}

Tensor as_rows(const Tensor& tensor, int64_t dims) {
  if (!tensor.defined()) return tensor;
  const Tensor rows = tensor.flatten(-dims).unsqueeze(0).flatten(0, -2);
  return rows.sym_stride(1) == 1 ? rows : rows.contiguous();
}

Tensor cast(const Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  if (tensor.dim() == 2 && tensor.stride(0) < tensor.stride(1)) return cast(tensor.t(), dtype).t();
  return ops::empty(tensor.sizes(), tensor.options().dtype(dtype)).copy_(tensor);
}

AutocastOff::AutocastOff(const Tensor& input) : dtype_(autocast_dtype(input)) {}

Tensors call(const char* name, std::vector<c10::IValue> arguments) {
  const c10::NoGradGuard no_grad;
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor() && !argument.toTensor().defined()) argument = c10::IValue();
  }
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  Tensors results;
  for (c10::IValue& result : arguments) results.push_back(std::move(result).toTensor());
  return results;
}

bool needs_grad(const Tensor& tensor) {
  return c10::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
}

Tensors differentiable(const Tensors& inputs, Tensors outputs, Tensors saved, Backward backward) {
  if (std::ranges::none_of(inputs, needs_grad)) return outputs;
  const auto closure = c10::make_intrusive<Closure>();
  closure->outputs = std::move(outputs);
  closure->saved = std::move(saved);
  closure->backward = std::move(backward);
  Tensors linked;
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (!needs_grad(inputs[input])) continue;
    closure->linked.push_back(input);
    linked.push_back(inputs[input]);
  }
  return Fused::apply(at::TensorList(linked), closure);
}

Tensor with_precomputed_gradients(const Tensors& inputs, const Tensor& value, Tensors grads) {
  std::vector<std::optional<at::ScalarType>> dtypes;
  for (const Tensor& input : inputs) {
    dtypes.push_back(needs_grad(input) ? std::optional(input.scalar_type()) : std::nullopt);
  }
  const auto backward = [dtypes](const Tensors& saved, const Tensors& upstream) {
    // A 1-D factor promotes the product to fp32, which is then rounded once.
    const Tensor factor = (upstream[0] / kGradScale).reshape({1});
    Tensors all(saved.size());
    for (size_t i = 0; i < saved.size(); ++i) {
      if (!dtypes[i]) continue;
      all[i] = shaped_like(saved[i], true, dtypes[i]);
      at::mul_out(all[i], saved[i], factor);
    }
    return all;
  };
  return differentiable(inputs, {value}, std::move(grads), backward)[0];
}

void forbid_autograd(torch::Library& library, const char* name) {
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                     torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace burnish::dropin
