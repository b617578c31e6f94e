#pragma once

#include "burnish/comm/group.h"

/// The collectives of tensor parallelism (Shoeybi et al., 2019) with sequence parallelism
/// (Korthikanti et al., 2022). Between blocks, each tensor rank holds an equal run of the tokens. A
/// block all-gathers them, applies a column-parallel and then a row-parallel Linear, and
/// reduce-scatters the partial sums. `Sharding` says how each weight is split.
namespace burnish::nn {

/// [tokens / ranks, features] to [tokens, features]. Its backward is a reduce-scatter.
Tensor all_gather_tokens(const Tensor& local, const comm::Group& tensor);
/// Partial sums [tokens, features] to [tokens / ranks, features]. Its backward is an all-gather.
Tensor reduce_scatter_tokens(const Tensor& all, const comm::Group& tensor);

/// Each rank uses the sum differently, so its backward is an all-reduce too.
Tensor all_reduce_with_grad(const Tensor& local, const comm::Group& group);

// The same collectives along the first dimension, with no gradient.
Tensor all_gather_rows(const Tensor& local, const comm::Group& group);
Tensor reduce_scatter_rows(const Tensor& all, const comm::Group& group);

}  // namespace burnish::nn
