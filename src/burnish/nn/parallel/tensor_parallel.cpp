#include "burnish/nn/parallel/tensor_parallel.h"

#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

Tensor all_gather_rows(const Tensor& local, const comm::Group& group) {
  Tensor all = ops::empty({local.size(0) * group.size(), local.size(1)}, local.options());
  group.local_shard(all).copy_(local.tensor_data());
  group.all_gather(all);
  return all;
}

Tensor reduce_scatter_rows(const Tensor& all, const comm::Group& group) {
  Tensor local = ops::empty({all.size(0) / group.size(), all.size(1)}, all.options());
  group.reduce_scatter(local, all.tensor_data());
  return local;
}

Tensor all_gather_tokens(const Tensor& local, const comm::Group& tensor) {
  if (tensor.is_single_rank()) return local;
  return ops::record(
      {local}, {all_gather_rows(local, tensor)}, false,
      [tensor](const Tensors& grads) { return Tensors{reduce_scatter_rows(grads[0], tensor)}; })[0];
}

Tensor reduce_scatter_tokens(const Tensor& all, const comm::Group& tensor) {
  if (tensor.is_single_rank()) return all;
  return ops::record(
      {all}, {reduce_scatter_rows(all, tensor)}, false,
      [tensor](const Tensors& grads) { return Tensors{all_gather_rows(grads[0], tensor)}; })[0];
}

Tensor all_reduce_with_grad(const Tensor& local, const comm::Group& group) {
  const auto summed = [group](const Tensor& values) {
    Tensor sum = values.tensor_data().clone(at::MemoryFormat::Contiguous);
    group.all_reduce(sum);
    return sum;
  };
  return ops::record({local}, {summed(local)}, false,
                     [summed](const Tensors& grads) { return Tensors{summed(grads[0])}; })[0];
}

}  // namespace burnish::nn
