#include "burnish/ops/loss/completions.h"

#include "burnish/ops/runtime/device.h"

namespace burnish::ops {

Completions Completions::from_lengths(const std::vector<int64_t>& lengths, at::Device device) {
  std::vector<int64_t> owners;
  for (int64_t answer = 0; answer < std::ssize(lengths); ++answer) {
    owners.insert(owners.end(), lengths[answer], answer);
  }
  return {to_tensor(lengths, device), to_tensor(owners, device)};
}

Tensor Completions::sum(const Tensor& per_token) const {
  return per_token.new_zeros_symint(lengths.sym_sizes()).index_add(0, segment_ids, per_token);
}

Tensor Completions::mean(const Tensor& per_token) const {
  return sum(per_token) / lengths.clamp_min(1);
}

Tensor Completions::broadcast(const Tensor& per_answer) const {
  return per_answer.index_select(0, segment_ids);
}

Tensor Completions::positions() const {
  return segment_ids.new_ones_symint(segment_ids.sym_sizes()).cumsum(0) - 1 -
         broadcast(lengths.cumsum(0) - lengths);
}

}  // namespace burnish::ops
