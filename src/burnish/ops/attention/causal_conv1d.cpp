#include "burnish/ops/attention/causal_conv1d.h"

#include <ATen/ops/cat.h>

#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

/// For each of `tokens`, the row so far back in its document, or zeros.
Tensor earlier(const Tensor& x, const Tensor& tokens, const Tensor& positions, int64_t back) {
  return x.index_select(0, (tokens - back).clamp_min_(0))
      .masked_fill(positions.index_select(0, tokens).lt(back).unsqueeze(1), 0);
}

Tensor convolution_plain(const Tensor& x, const Tensor& weight, const Tensor& positions) {
  const Tensor wide = x.to(at::kFloat);
  const int64_t taps = weight.size(0);
  Tensor y = wide * weight[taps - 1];
  for (int64_t back = 1; back < taps; ++back)
    y = y + wide.roll(back, 0).masked_fill(positions.lt(back).unsqueeze(1), 0) *
                weight[taps - 1 - back];
  return y.to(x.dtype());
}

Tensor resume(const Tensor& x, const Tensor& weight, const RecurrentCache& memory) {
  const Tensor window = at::cat({memory.states.index_select(0, memory.rows), x.to(at::kFloat)}, 1);
  memory.states.index_copy_(0, memory.rows, window.slice(1, x.size(1)));
  return (window.unflatten(1, weight.sizes()) * weight).sum(1).to(x.dtype());
}

void remember(const Tensor& x, int64_t taps, const Documents& documents,
              const RecurrentCache& memory) {
  const Tensor lasts = to_tensor(documents.starts, x.device()).slice(0, 1) - 1;
  Tensors rows;
  for (int64_t back = taps - 2; back >= 0; --back)
    rows.push_back(earlier(x, lasts, documents.positions, back));
  if (!rows.empty()) memory.states.index_copy_(0, memory.rows, at::cat(rows, 1).to(at::kFloat));
}

}  // namespace

Tensor causal_conv1d(const Tensor& x, const Tensor& weight, const Documents& documents,
                     const RecurrentCache& memory) {
  expect_shape("convolution: weight", weight, {-1, x.size(1)});
  if (memory.decoding) return resume(x, weight, memory);
  if (memory.states.defined()) remember(x, weight.size(0), documents, memory);
  const Tensor& positions = documents.positions;
  expect_shape("convolution: positions", positions, {x.size(0)});
  if (!has_fused_kernel(Op::kCausalConv1d, x)) {
    return recompute({x, weight}, [positions](const Tensors& in) {
      return Tensors{convolution_plain(in[0], in[1], positions)};
    })[0];
  }
  const auto run = [positions, input = with_dense_rows(x.tensor_data()),
                    taps = weight.tensor_data().contiguous()](const Tensor& grad_y,
                                                              const Tensor& grad_weight) {
    Tensor out = empty(input.sizes(), input.options());
    KernelGuard(input)->causal_conv1d({input.size(0), input.size(1), taps.size(0),
                                       data<int64_t>(positions), matrix(input), data<float>(taps),
                                       matrix(grad_y), matrix(out), data<float>(grad_weight)});
    return out;
  };
  return record({x, weight}, {run({}, {})}, false,
                [run, shape = weight.sizes().vec()](const Tensors& grads) {
                  const Tensor grad_weight = zeros(shape, at::kFloat);
                  return Tensors{run(with_dense_rows(grads[0]), grad_weight), grad_weight};
                })[0];
}

}  // namespace burnish::ops
