#include "burnish/ops/loss/completions.h"

#include "burnish/ops/runtime/device.h"

namespace burnish::ops {

Completions Completions::from_lengths(const std::vector<int64_t>& lengths, at::Device device) {
  std::vector<int64_t> ids;
  for (int64_t completion = 0; completion < std::ssize(lengths); ++completion) {
    ids.insert(ids.end(), lengths[completion], completion);
  }
  return {to_tensor(lengths, device), to_tensor(ids, device)};
}

Tensor Completions::sum(const Tensor& per_token) const {
  return per_token.new_zeros_symint(lengths.sym_sizes()).index_add(0, segment_ids, per_token);
}

Tensor Completions::mean(const Tensor& per_token) const {
  return sum(per_token) / lengths.clamp_min(1);
}

Tensor Completions::broadcast(const Tensor& per_completion) const {
  return per_completion.index_select(0, segment_ids);
}

Tensor Completions::positions() const {
  return segment_ids.new_ones_symint(segment_ids.sym_sizes()).cumsum(0) - 1 -
         broadcast(lengths.cumsum(0) - lengths);
}

}  // namespace burnish::ops
