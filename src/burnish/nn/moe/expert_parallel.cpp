#include "burnish/nn/moe/expert_parallel.h"

#include <ATen/ops/cat.h>

#include <numeric>

#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::nn {
namespace {

using Counts = std::vector<int64_t>;

struct Transfer {
  Tensor in;
  comm::Work done;

  static Transfer start(const comm::Group& group, const Tensor& out, const Counts& out_counts,
                        const Counts& in_counts) {
    const Tensor in =
        ops::empty({std::reduce(in_counts.begin(), in_counts.end()), out.size(1)}, out.options());
    return {in, group.all_to_all(in, out.tensor_data().contiguous(), in_counts, out_counts)};
  }
};

/// Starts an all-to-all, and returns a function that waits for it. It records two autograd nodes:
/// backward starts the gradient's all-to-all at the later one, and waits at the earlier.
std::function<Tensor()> send(const comm::Group& group, const Tensor& out, const Counts& out_counts,
                             const Counts& in_counts) {
  const Transfer forward = Transfer::start(group, out, out_counts, in_counts);
  const auto backward = std::make_shared<Transfer>();
  const Tensor in_flight =
      ops::record({out}, {forward.in}, false, [backward](const Tensors& /*grads*/) {
        backward->done();
        return Tensors{backward->in};
      })[0];
  return [=] {
    forward.done();
    return ops::record({in_flight}, {forward.in}, false,
                       [group, backward, in_counts, out_counts](const Tensors& grads) {
                         *backward = Transfer::start(group, grads[0], in_counts, out_counts);
                         return grads;
                       })[0];
  };
}

}  // namespace

TokenDispatcher::TokenDispatcher(const Tensor& x, const Routing& routing, int64_t experts,
                                 const ForwardContext& ctx)
    : group_(ctx.expert_group), tokens_(x.size(0)) {
  const Tensor host = routing.expert_ids.cpu().contiguous();
  const int64_t top_k = host.size(1);
  std::vector<int64_t> sent;
  for (int64_t peer = 0; peer < group_.size(); ++peer) {
    const comm::Range peer_experts = local_experts(experts, group_, ctx.tensor_group, peer);
    const int64_t before = std::ssize(sent);
    for (int64_t token = 0; token < tokens_; ++token) {
      const std::span ids(host.const_data_ptr<int64_t>() + token * top_k, top_k);
      if (std::ranges::any_of(
              ids, [&](int64_t id) { return id >= peer_experts.first && id < peer_experts.end(); }))
        sent.push_back(token);
    }
    sent_counts_.push_back(std::ssize(sent) - before);
  }
  for (const Counts& counts : group_.all_gather_object("sending tokens to experts", sent_counts_))
    received_counts_.push_back(counts.at(group_.rank()));
  sent_ = ops::to_tensor(sent, x.device());
  const Tensor both = at::cat({routing.expert_ids.to(at::kFloat), routing.weights}, 1);
  routing_ = send(group_, both.index_select(0, sent_), sent_counts_, received_counts_);
  rows_ = send(group_, x.index_select(0, sent_), sent_counts_, received_counts_);
}

std::pair<Tensor, Routing> TokenDispatcher::wait_dispatch() const {
  const Tensors both = routing_().chunk(2, 1);
  return {rows_(), {both[0].to(at::kLong), both[1]}};
}

Tensor TokenDispatcher::combine(const Tensor& results) const {
  const Tensor returned = send(group_, results, received_counts_, sent_counts_)();
  const Tensor sums = ops::zeros({tokens_, results.size(1)}, results.options().dtype(at::kFloat));
  return sums.index_add(0, sent_, returned.to(at::kFloat)).to(results.dtype());
}

}  // namespace burnish::nn
