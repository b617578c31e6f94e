#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// Which elements of a head turn: as many as there are angles, from `offset` on.
struct RopeLayout {
  int64_t head_dim = 0;  // 0: whole heads turn
  int64_t offset = 0;
  bool interleaved = false;  // neighbours pair up, as against the two halves
};

/// Rotates the first `rotated_heads` of x[tokens, heads * head_dim], and passes the rest on.
/// `angles` is fp32 [tokens, 2 * pairs]: the cosines, then the sines.
Tensor rope(const Tensor& x, const Tensor& angles, int64_t rotated_heads, RopeLayout layout = {});
Tensor rope_reference(const Tensor& x, const Tensor& angles, int64_t rotated_heads,
                      const RopeLayout& layout = {});

/// The kernel alone, with no graph. The inverse turn is the backward pass.
Tensor rotate(const Tensor& x, const Tensor& angles, int64_t rotated_heads, bool inverse,
              const RopeLayout& layout = {});

}  // namespace burnish::ops
