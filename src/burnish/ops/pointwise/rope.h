#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// Which elements of a head RoPE rotates: cos_sin.size(1) of them, from `offset` on.
struct RopeLayout {
  int64_t head_dim = 0;  // 0: whole heads are rotated
  int64_t offset = 0;
  bool interleaved = false;  // pairs are (2i, 2i + 1), as in GPT-J, instead of rotate_half
};

/// RoPE (Su et al., 2021) on the first `rotated_heads` of x[tokens, heads * head_dim]. The other
/// heads are copied. `cos_sin` is fp32 [tokens, rotary_dim]: the cosines, then the sines.
Tensor rope(const Tensor& x, const Tensor& cos_sin, int64_t rotated_heads, RopeLayout layout = {});
Tensor rope_reference(const Tensor& x, const Tensor& cos_sin, int64_t rotated_heads,
                      const RopeLayout& layout = {});

/// The raw kernel, without autograd. The inverse rotation is the backward pass.
Tensor rotate(const Tensor& x, const Tensor& cos_sin, int64_t rotated_heads, bool inverse,
              const RopeLayout& layout = {});

}  // namespace burnish::ops
