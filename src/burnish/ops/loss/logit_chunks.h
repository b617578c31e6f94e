#pragma once

#include "burnish/ops/runtime/tensor.h"

/// How the fused heads hold logits: in fp32, a chunk of rows at a time.
namespace burnish::ops {

/// The most that a head's logits take at a time.
int64_t logit_chunk_bytes(at::Device device);
/// For a device that need not be here.
int64_t logit_chunk_bytes(at::Device device, bool is_fused);

/// Uninitialised rows, spaced to suit the caches.
Tensor empty_logits(int64_t rows, int64_t classes, const at::TensorOptions& options);

/// Room for a gradient in `type`: the logits' own memory, unless that type is wider.
Tensor gradient_buffer_for(const Tensor& logits, at::ScalarType type);

/// One chunk's rows of any tensor. An undefined tensor stays so.
struct Chunk {
  int64_t first;
  int64_t count;

  Tensor operator()(const Tensor& all) const {
    return all.defined() ? all.narrow(0, first, count) : all;
  }
};

/// As few chunks as keep their logits within `bytes`, of about equal size.
std::vector<Chunk> split_into_chunks(int64_t rows, int64_t classes, int64_t bytes);

}  // namespace burnish::ops
