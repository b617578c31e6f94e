#include "burnish/ops/attention/scan.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <numeric>

#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

constexpr int64_t kChunk = 64;

Tensors inputs_of(const ScanInputs& x) { return {x.q, x.k, x.v, x.log_decay, x.beta}; }

/// In fp32, and all as [tokens, heads, size].
ScanInputs for_each_head(const ScanInputs& x) {
  const int64_t group = x.v.size(1) / x.k.size(1);
  return {x.q.to(at::kFloat).repeat_interleave(group, 1),
          x.k.to(at::kFloat).repeat_interleave(group, 1), x.v.to(at::kFloat),
          x.log_decay.unsqueeze(2), x.beta.unsqueeze(2)};
}

Tensor step_plain(const ScanInputs& x, bool corrects, const RecurrentCache& memory) {
  const Tensor key = x.k.unsqueeze(3);
  const Tensor state = memory.states.index_select(0, memory.rows)
                           .view({x.v.size(0), x.v.size(1), x.k.size(2), -1})
                           .mul_(x.log_decay.exp().unsqueeze(3));
  const Tensor error = corrects ? x.v - (state * key).sum(2) : x.v;
  state.addcmul_(key, (error * x.beta).unsqueeze(2));
  memory.states.index_copy_(0, memory.rows, state.flatten(1));
  return (state * x.q.unsqueeze(3)).sum(2);
}

/// Within a chunk the steps are solved together, so that only the chunks' states follow in turn.
/// Each document is filled up to whole chunks with tokens that change nothing.
Tensor chunks_plain(const ScanInputs& x, bool corrects, const Documents& documents,
                    const RecurrentCache& memory) {
  const int64_t tokens = x.v.size(0);
  std::vector<int64_t> sources;
  std::vector<int64_t> places;
  std::vector<int64_t> chunk_ends;
  for (int64_t document = 0; document < documents.count(); ++document) {
    for (int64_t token = documents.starts[document]; token < documents.starts[document + 1];
         ++token) {
      places.push_back(std::ssize(sources));
      sources.push_back(token);
    }
    chunk_ends.push_back((std::ssize(sources) + kChunk - 1) / kChunk);
    sources.resize(chunk_ends.back() * kChunk, tokens);
  }
  const Tensor index = to_tensor(sources, x.v.device());
  const auto in_chunks = [&](const Tensor& all) {  // [chunks, heads, kChunk, size]
    return at::cat({all, all.new_zeros({1, all.size(1), all.size(2)})})
        .index_select(0, index)
        .unflatten(0, {-1, kChunk})
        .transpose(1, 2);
  };
  const Tensor q = in_chunks(x.q);
  const Tensor k = in_chunks(x.k);
  const Tensor rate = in_chunks(x.beta);
  const Tensor faded = in_chunks(x.log_decay).cumsum(2);
  const Tensor at_end = faded.narrow(2, kChunk - 1, 1);
  const Tensor is_later = q.new_ones({kChunk, kChunk}).triu_(1).gt(0);
  const Tensor between = (faded - faded.mT()).masked_fill(is_later, -INFINITY).exp();
  const auto solved = [&, system = corrects ? (k * rate).matmul(k.mT()) * between
                                            : Tensor()](const Tensor& right) {
    return (corrects ? at::linalg_solve_triangular(system, right * rate, false, true, true)
                     : right * rate)
        .unbind(0);
  };
  const Tensors written = solved(in_chunks(x.v));
  const Tensors read = corrects ? solved(k * faded.exp()) : Tensors();
  const Tensors within = (q.matmul(k.mT()) * between).unbind(0);
  const Tensors queries = (q * faded.exp()).unbind(0);
  const Tensors keys = (k * (at_end - faded).exp()).mT().unbind(0);
  const Tensors kept = at_end.exp().unbind(0);

  Tensors outs;
  Tensors last_states;
  for (const int64_t end : chunk_ends) {
    Tensor state = q.new_zeros({q.size(1), q.size(3), x.v.size(2)});
    for (int64_t i = std::ssize(outs); i < end; ++i) {
      const Tensor updates = corrects ? written[i] - read[i].bmm(state) : written[i];
      outs.push_back(queries[i].bmm(state) + within[i].bmm(updates));
      state = state * kept[i] + keys[i].bmm(updates);
    }
    if (memory.states.defined()) last_states.push_back(state.flatten());
  }
  if (memory.states.defined()) memory.states.index_copy_(0, memory.rows, at::stack(last_states));
  return at::cat(outs, 1).transpose(0, 1).index_select(0, to_tensor(places, x.v.device()));
}

/// The kernel's operands.
struct Operands {
  Tensors wide;
  kernels::ScanArgs args;

  Operands(const Tensors& inputs, bool corrects, const std::vector<int64_t>& starts,
           const Tensor& errors) {
    for (const Tensor& input : inputs) {
      const bool ready = input.scalar_type() == at::kFloat && input.is_contiguous();
      wide.push_back(ready ? input : empty(input.sizes(), at::kFloat).copy_(input));
    }
    args = {.documents = std::ssize(starts) - 1,
            .num_heads = wide[2].size(1),
            .num_key_heads = wide[1].size(1),
            .key_dim = wide[1].size(2),
            .value_dim = wide[2].size(2),
            .delta_rule = corrects,
            .starts = starts.data(),
            .q = data<float>(wide[0]),
            .k = data<float>(wide[1]),
            .v = data<float>(wide[2]),
            .log_decay = data<float>(wide[3]),
            .beta = data<float>(wide[4]),
            .errors = data<float>(errors)};
  }
};

Tensors scan_back(const Tensors& inputs, const Operands& x, const Tensor& grad_out) {
  const Tensor wide = empty(grad_out.sizes(), at::kFloat).copy_(grad_out);
  const std::vector<int64_t> by_head{wide.size(0), x.args.num_key_heads,
                                     x.args.num_heads / x.args.num_key_heads, x.args.key_dim};
  Tensors grads{zeros(by_head, at::kFloat), zeros(by_head, at::kFloat),
                empty(wide.sizes(), at::kFloat), zeros(inputs[3].sizes(), at::kFloat),
                zeros(inputs[4].sizes(), at::kFloat)};
  KernelGuard(wide)->scan_grad({x.args, data<float>(wide), data<float>(grads[0]),
                                data<float>(grads[1]), data<float>(grads[2]), data<float>(grads[3]),
                                data<float>(grads[4])});
  for (size_t i = 0; i < 3; ++i)
    grads[i] = (i < 2 ? grads[i].sum(2) : grads[i]).to(inputs[i].dtype());
  return grads;
}

}  // namespace

Tensor scan(const ScanInputs& x, bool corrects, const Documents& documents,
            const RecurrentCache& memory) {
  const int64_t tokens = x.v.size(0);
  expect_shape("scan: k", x.k, {tokens, -1, -1});
  expect_shape("scan: q", x.q, x.k.sizes());
  expect_shape("scan: log_decay", x.log_decay, {tokens, x.v.size(1)});
  expect_shape("scan: rate", x.beta, x.log_decay.sizes());
  expect_shape("scan: states", memory.states, {-1, x.v.size(1) * x.k.size(2) * x.v.size(2)});
  if (!has_fused_kernel(Op::kScan, x.v)) {
    return recompute(inputs_of(x), [=](const Tensors& in) {
      const ScanInputs wide = for_each_head({in[0], in[1], in[2], in[3], in[4]});
      const Tensor out = memory.decoding ? step_plain(wide, corrects, memory)
                                         : chunks_plain(wide, corrects, documents, memory);
      return Tensors{out.to(in[2].dtype())};
    })[0];
  }

  std::vector<int64_t> starts = documents.starts;
  if (memory.decoding) {
    starts.resize(tokens + 1);
    std::iota(starts.begin(), starts.end(), 0);
  }
  Tensors inputs;
  for (const Tensor& input : inputs_of(x)) inputs.push_back(input.tensor_data());
  const Tensor errors = c10::GradMode::is_enabled() ? empty(x.v.sizes(), at::kFloat) : Tensor();
  const Tensor out = empty(x.v.sizes(), at::kFloat);
  Operands operands(inputs, corrects, starts, errors);
  operands.args.states = matrix(memory.states);
  operands.args.state_rows = data<int64_t>(memory.rows);
  operands.args.has_initial_state = memory.decoding;
  operands.args.out = data<float>(out);
  KernelGuard(out)->scan(operands.args);
  return record(inputs_of(x), {out.to(x.v.dtype())}, false, [=](const Tensors& grads) {
    return scan_back(inputs, {inputs, corrects, starts, errors}, grads[0]);
  })[0];
}

}  // namespace burnish::ops
