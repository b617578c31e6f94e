#pragma once

// Each op in torch.ops.burnish is a composite. It resolves dtypes and shapes, and then runs either
// the reference implementation or a private op around the kernel, whose name starts with "_". The
// private ops have meta kernels, so that torch.compile can trace forward and backward.

#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <functional>
#include <optional>
#include <utility>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::dropin {

using OptionalTensor = std::optional<Tensor>;

/// Maps None to an undefined tensor.
inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

/// A schema's results cannot be None, so an empty tensor replaces an omitted one.
Tensor placeholder(const Tensor& like);
Tensor or_placeholder(const Tensor& tensor, const Tensor& like);
/// For meta kernels: a contiguous tensor like `like`, or a placeholder unless `needed`.
Tensor shaped_like(const Tensor& like, bool needed = true,
                   std::optional<at::ScalarType> dtype = {});

/// Flattens to [the leading dimensions, the last `dims` of them], with contiguous rows.
Tensor as_rows(const Tensor& tensor, int64_t dims = 1);
/// The tensor itself if it has this dtype, or else a pooled copy with the same memory order.
Tensor cast(const Tensor& tensor, at::ScalarType dtype);

/// Disables autocast while it is alive, for ops that choose their own dtypes.
class AutocastOff {
 public:
  explicit AutocastOff(const Tensor& input);
  /// The dtype that autocast would have cast the input to.
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }

 private:
  at::ScalarType dtype_;
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// Calls a private op through the dispatcher, and records no gradient.
Tensors call(const char* name, std::vector<c10::IValue> arguments);

/// Returns the inputs' gradients. Those of unused outputs are undefined in `grads`.
using Backward = std::function<Tensors(const Tensors& saved, const Tensors& grads)>;

/// Attaches outputs to the autograd graph. Unlike `ops::record`, it uses save_for_backward, so that
/// activation checkpointing can drop `saved`, and FSDP can all-gather it again. `backward` must
/// therefore capture no tensor.
Tensors differentiable(const Tensors& inputs, Tensors outputs, Tensors saved, Backward backward);

bool needs_grad(const Tensor& tensor);

/// A gradient that is computed before the upstream gradient is known is scaled by this, to avoid
/// fp16 underflow. As a power of two, it changes nothing in other dtypes.
constexpr double kGradScale = 1024;

/// Attaches a scalar to the graph whose gradients, times kGradScale, are already computed.
Tensor with_precomputed_gradients(const Tensors& inputs, const Tensor& value, Tensors grads);

/// Makes a second derivative through a private op an error.
void forbid_autograd(torch::Library& library, const char* name);

template <class Kernel, class Shapes>
void define_private(torch::Library& library, const char* schema, Kernel kernel, Shapes shapes,
                    bool syncs_device = false) {
  const std::string name(schema, std::string_view(schema).find('('));
  std::vector tags{at::Tag::pt2_compliant_tag};
  if (syncs_device) tags.push_back(at::Tag::cudagraph_unsafe);
  library.def(schema, std::as_const(tags));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, shapes));
  forbid_autograd(library, name.c_str());
}

template <class Body>
void define(torch::Library& library, const char* schema, Body body) {
  const std::string name(schema, std::string_view(schema).find('('));
  library.def(schema, {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, body));
}

}  // namespace burnish::dropin
