#pragma once

// Each op in torch.ops.burnish is a composite. It settles types and shapes, and then runs either
// the plain twin or a private op around the kernel, whose name starts with "_". The private ops
// have shape functions, so that torch.compile can trace both passes.

#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <functional>
#include <optional>
#include <utility>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::dropin {

using OptionalTensor = std::optional<Tensor>;

/// The undefined tensor stands for None.
inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

/// A schema's results cannot be None, so a tensor of no elements stands for one that is left out.
Tensor placeholder(const Tensor& like);
Tensor or_placeholder(const Tensor& tensor, const Tensor& like);
/// For shape functions: a contiguous tensor like `like`, or `nothing` unless `wanted`.
Tensor shaped_like(const Tensor& like, bool wanted = true, std::optional<at::ScalarType> type = {});

/// [all the other dimensions, the last `dims` of them], with contiguous rows.
Tensor as_rows(const Tensor& tensor, int64_t dims = 1);
/// The tensor itself if it has this type, or else a copy in pooled memory with the same order.
Tensor cast(const Tensor& tensor, at::ScalarType type);

/// Switches autocast off while it lives, for ops that choose their own types.
class AutocastOff {
 public:
  explicit AutocastOff(const Tensor& input);
  /// What autocast would have multiplied the input in.
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }

 private:
  at::ScalarType dtype_;
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// Calls a private op through the dispatcher, and records no gradient.
Tensors call(const char* name, std::vector<c10::IValue> arguments);

/// Returns the inputs' gradients. Those of unused outputs come undefined.
using Backward = std::function<Tensors(const Tensors& saved, const Tensors& grads)>;

/// Joins outputs to the graph. Unlike `ops::record`, it leaves `saved` with autograd, where
/// checkpointing can drop it and sharded weights can be gathered again. So `backward` must hold no
/// tensor itself.
Tensors differentiable(const Tensors& inputs, Tensors outputs, Tensors saved, Backward backward);

bool needs_grad(const Tensor& tensor);

/// A gradient that is made before the loss's own factor is known is held this much larger, so that
/// fp16 keeps its small terms. As a power of two, it changes nothing in the other types.
constexpr double kGradScale = 1024;

/// Joins one value to the graph, whose gradients, times kHeadroom, are known already.
Tensor with_precomputed_gradients(const Tensors& inputs, const Tensor& value, Tensors grads);

/// Makes a second derivative through a private op an error.
void forbid_autograd(torch::Library& library, const char* name);

template <class Kernel, class Shapes>
void define_private(torch::Library& library, const char* schema, Kernel kernel, Shapes shapes,
                    bool reads_device = false) {
  const std::string name(schema, std::string_view(schema).find('('));
  std::vector tags{at::Tag::pt2_compliant_tag};
  if (reads_device) tags.push_back(at::Tag::cudagraph_unsafe);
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
