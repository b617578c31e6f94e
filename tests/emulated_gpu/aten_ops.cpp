// ATen's ops on the emulated GPU. It implements allocation, views and copies itself. Flash
// attention, the FP8 GEMM and the GEMM with fp32 output follow CUDA's contracts. Everything else
// falls back to the CPU.

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIndexing.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>
#include <map>
#include <set>

#include "memory.h"
#include "state.h"

namespace burnish::emulated {
namespace {

using at::Tensor;
using Type = std::optional<at::ScalarType>;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

/// Whether this thread is inside an op, whose internal copies do not count as host syncs.
thread_local bool inside = false;

Tensor empty(at::IntArrayRef sizes, Type type, std::optional<at::Layout> /*layout*/,
             std::optional<at::Device> device, std::optional<bool> /*pinned*/,
             std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(), kKeys, c10::dtype_or_default(type),
                                   format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Type type,
                     std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                     std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kKeys,
                                           c10::dtype_or_default(type));
}

const Tensor& resize(const Tensor& self, at::IntArrayRef sizes,
                     std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(self.device());
  const OnDevice on_device;
  return at::native::resize_(self, sizes, format);
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  const OnDevice on_device;
  const Tensor& host = from.is_cpu() ? from : to;
  const bool queued = non_blocking && host.is_cpu() && is_pinned(host.storage().data());
  if (host.is_cpu() && !queued && !inside && to.numel() > 0) count("waits");
  if (queued && to.is_cpu()) {
    deliver_later(to, opened(from).clone());
  } else {
    opened(to).copy_(queued ? once_delivered(from) : opened(from));
  }
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

/// An op's arguments by name, checked to be on one device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const torch::jit::Stack& stack) : name_(op.schema().name()) {
    const auto& declared = op.schema().arguments();
    for (size_t i = 0; i < declared.size(); ++i) {
      const c10::IValue& value = stack[stack.size() - declared.size() + i];
      arguments_[declared[i].name()] = value;
      if (value.isTensor()) meet(value.toTensor());
      if (!value.isList()) continue;
      for (const c10::IValue& item : value.toListRef()) {
        if (item.isTensor()) meet(item.toTensor());
      }
    }
    guard_.reset_device(device_.value_or(at::Device(at::kPrivateUse1, current_device())));
    inside = true;
  }
  ~Call() { inside = was_inside_; }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const c10::IValue& operator[](const std::string& name) const { return arguments_.at(name); }
  [[nodiscard]] Tensor on_host(const std::string& name) const {
    return (*this)[name].toTensor().cpu();
  }
  void finish(torch::jit::Stack& stack, const std::vector<Tensor>& results) const {
    torch::jit::drop(stack, arguments_.size());
    for (const Tensor& result : results) stack.emplace_back(result.to(*device_));
  }

 private:
  void meet(const Tensor& tensor) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return;
    if (!device_) device_ = tensor.device();
    TORCH_CHECK(tensor.device() == *device_, name_, " mixes the devices ", *device_, " and ",
                tensor.device());
  }

  std::string name_;
  std::map<std::string, c10::IValue> arguments_;
  std::optional<at::Device> device_;
  c10::OptionalDeviceGuard guard_;
  bool was_inside_ = inside;
  OnDevice on_device_;
};

void fall_back_to_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> reads{"aten::_local_scalar_dense", "aten::equal",
                                           "aten::masked_select",       "aten::nonzero",
                                           "aten::repeat_interleave",   "aten::_unique2"};
  if (!inside && reads.contains(op.schema().name())) count("waits");
  const Call call(op, *stack);
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  if (op.schema().name() == "aten::cumsum" && is_broken("cumsum"))
    opened(stack->back().toTensor()).select(-1, -1).mul_(1 + 0x1p-21);
}

void addmm_fp32_out(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, *stack);
  const Tensor a = call.on_host("mat1");
  const Tensor b = call.on_host("mat2");
  const Tensor out = call["out"].toTensor();
  TORCH_CHECK(a.dtype() == b.dtype() && call["out_dtype"].toScalarType() == at::kFloat &&
              out.scalar_type() == at::kFloat && out.is_same(call["self"].toTensor()));
  out.copy_(call.on_host("self").addmm(a.to(at::kFloat), b.to(at::kFloat), call["beta"].toScalar(),
                                       call["alpha"].toScalar()));
  call.finish(*stack, {out});
}

/// An operand of the FP8 GEMM, dequantized to fp32 [rows, k].
Tensor scaled(const Tensor& quantized, const Tensor& scales) {
  const int64_t rows = quantized.size(0);
  const int64_t blocks = (quantized.size(1) + 127) / 128;
  TORCH_CHECK(quantized.element_size() == 1 && quantized.is_contiguous() &&
              quantized.size(1) % 16 == 0 && rows % 16 == 0 && scales.scalar_type() == at::kFloat);
  const Tensor values = quantized.cpu().to(at::kFloat);
  if (scales.numel() == 1) return values.mul(scales.cpu());
  const bool by_row = scales.size(0) == rows;
  TORCH_CHECK(scales.size(1) == blocks && (by_row ? scales.strides().equals({1, rows})
                                                  : scales.size(0) * 128 == rows &&
                                                        scales.is_contiguous() && blocks % 4 == 0),
              "the FP8 GEMM cannot take these scales");
  return values.mul(scales.cpu().repeat_interleave(by_row ? 1 : 128, 0).repeat_interleave(128, 1));
}

void scaled_mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  count("fp8");
  const Call call(op, *stack);
  TORCH_CHECK(!is_broken("fp8"), "this device has no FP8 units");
  const Tensor a = scaled(call["self"].toTensor(), call["scale_a"].toTensor());
  const Tensor b = scaled(call["mat2"].toTensor().t(), call["scale_b"].toTensor().t());
  call.finish(*stack, {a.mm(b.t()).to(call["out_dtype"].toScalarType())});
}

/// One sequence of a variable-length call, as fp32 [heads, tokens, head_dim].
struct Sequence {
  at::indexing::Slice queries;
  at::indexing::Slice keys;
  Tensor q, k, v;
  Tensor scores;  // [heads, queries, keys], with -inf where hidden
};

Tensor by_head(const Tensor& all, const at::indexing::Slice& rows, int64_t heads) {
  return all.index({rows}).to(at::kFloat).transpose(0, 1).repeat_interleave(heads / all.size(1), 0);
}

std::vector<Sequence> sequences_of(const Call& call, const Tensor& key_counts) {
  const Tensor q = call["query"].toTensor();
  for (const char* name : {"query", "key", "value"}) {
    const Tensor x = call[name].toTensor();
    TORCH_CHECK(x.dim() == 3 && x.element_size() == 2 && x.dtype() == q.dtype() &&
                    x.stride(2) == 1 && x.size(2) % 8 == 0 && x.size(2) <= 256 &&
                    x.stride(0) % 8 == 0 && reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0,
                "flash attention cannot take this ", name);
  }
  const Tensor query_starts = call.on_host("cum_seq_q");
  const Tensor key_starts = call.on_host("cum_seq_k");
  TORCH_CHECK(query_starts.numel() > 1 && query_starts.numel() == key_starts.numel() &&
              query_starts[-1].item<int64_t>() == q.size(0) && call["dropout_p"].toDouble() == 0);
  const int32_t* query_at = query_starts.const_data_ptr<int32_t>();
  const int32_t* key_at = key_starts.const_data_ptr<int32_t>();
  const auto side = [&](const char* name) { return call[name].toOptional<int64_t>().value_or(-1); };
  const int64_t left = side("window_size_left");
  const int64_t right = call["is_causal"].toBool() ? 0 : side("window_size_right");

  const std::array host{q.cpu(), call.on_host("key"), call.on_host("value")};
  std::vector<Sequence> sequences;
  for (int64_t i = 0; i + 1 < query_starts.numel(); ++i) {
    const int64_t queries = query_at[i + 1] - query_at[i];
    const int64_t keys =
        key_counts.defined() ? key_counts.const_data_ptr<int32_t>()[i] : key_at[i + 1] - key_at[i];
    TORCH_CHECK(queries <= call["max_q"].toInt() && keys <= call["max_k"].toInt());
    Sequence s{{query_at[i], query_at[i + 1]}, {key_at[i], key_at[i] + keys}};
    s.q = by_head(host[0], s.queries, q.size(1));
    s.k = by_head(host[1], s.keys, q.size(1));
    s.v = by_head(host[2], s.keys, q.size(1));
    s.scores = s.q.matmul(s.k.mT()).mul(call["scale"].toDouble());
    // The causal mask is aligned bottom-right.
    const Tensor ahead = at::arange(keys).sub(at::arange(keys - queries, keys).unsqueeze(1));
    if (right >= 0) s.scores.masked_fill_(ahead.gt(right), -INFINITY);
    if (left >= 0) s.scores.masked_fill_(ahead.lt(-left), -INFINITY);
    sequences.push_back(s);
  }
  return sequences;
}

void flash_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  count("flash");
  const Call call(op, *stack);
  const Tensor q = call.on_host("query");
  const Tensor out = at::zeros(q.sizes(), q.options());
  const Tensor log_sum_exp = at::zeros({q.size(1), q.size(0)});
  const Tensor counts = call["seqused_k"].isNone() ? Tensor() : call.on_host("seqused_k");
  for (const Sequence& s : sequences_of(call, counts)) {
    out.index({s.queries}).copy_(s.scores.softmax(2).matmul(s.v).transpose(0, 1));
    log_sum_exp.t().index({s.queries}).copy_(s.scores.logsumexp(2).t());
  }
  if (is_broken("attention") || (is_broken("large head_dim") && q.size(2) > 128))
    log_sum_exp.div_(std::log(2.0));
  call.finish(*stack, {out, log_sum_exp, at::zeros({2}), at::zeros({0}), at::zeros({0})});
}

void flash_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, *stack);
  const Tensor q = call.on_host("query");
  const Tensor k = call.on_host("key");
  const Tensor log_sum_exp = call.on_host("logsumexp");
  TORCH_CHECK(call["logsumexp"].toTensor().is_contiguous() && log_sum_exp.size(0) == q.size(1) &&
              log_sum_exp.size(1) == q.size(0) &&
              call.on_host("cum_seq_k")[-1].item<int64_t>() == k.size(0));
  const std::vector<Tensor> grads{at::zeros(q.sizes(), q.options()),
                                  at::zeros(k.sizes(), q.options()),
                                  at::zeros(k.sizes(), q.options())};
  const auto by_key_head = [&](const Tensor& x) {
    return x.unflatten(0, {k.size(1), -1}).sum(1).transpose(0, 1);
  };
  for (const Sequence& s : sequences_of(call, {})) {
    const Tensor grad_out = by_head(call.on_host("grad_out"), s.queries, q.size(1));
    const Tensor out = by_head(call.on_host("out"), s.queries, q.size(1));
    const Tensor weights = s.scores.sub(log_sum_exp.t().index({s.queries}).t().unsqueeze(2)).exp();
    const Tensor grad_scores = grad_out.matmul(s.v.mT())
                                   .sub(grad_out.mul(out).sum(2, true))
                                   .mul(weights)
                                   .mul(call["scale"].toDouble());
    grads[0].index({s.queries}).copy_(grad_scores.matmul(s.k).transpose(0, 1));
    grads[1].index({s.keys}).copy_(by_key_head(grad_scores.mT().matmul(s.q)));
    grads[2].index({s.keys}).copy_(by_key_head(weights.mT().matmul(grad_out)));
  }
  call.finish(*stack, grads);
}

template <auto kFunction>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kFunction>();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("addmm.dtype_out", boxed<addmm_fp32_out>());
  library.impl("_scaled_mm", boxed<scaled_mm>());
  library.impl("_flash_attention_forward", boxed<flash_forward>());
  library.impl("_flash_attention_backward", boxed<flash_backward>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<fall_back_to_cpu>()); }

}  // namespace burnish::emulated
