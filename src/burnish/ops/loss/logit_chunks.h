#pragma once

#include "burnish/ops/runtime/tensor.h"

/// The fused losses hold logits in fp32, one chunk of rows at a time.
namespace burnish::ops {

/// The maximum size of a chunk of logits.
int64_t logit_chunk_bytes(at::Device device);
/// The same for planning, where the device need not be present.
int64_t logit_chunk_bytes(at::Device device, bool is_fused);

/// Uninitialized rows, padded to avoid cache conflicts.
Tensor empty_logits(int64_t rows, int64_t vocab_size, const at::TensorOptions& options);

/// A buffer for the logits' gradient in `dtype`. It aliases the logits if it fits.
Tensor gradient_buffer_for(const Tensor& logits, at::ScalarType dtype);

/// A range of rows, which slices any tensor. An undefined tensor stays undefined.
struct Chunk {
  int64_t first;
  int64_t count;

  Tensor operator()(const Tensor& all) const {
    return all.defined() ? all.narrow(0, first, count) : all;
  }
};

/// The fewest chunks, of about equal size, whose logits each fit in `bytes`.
std::vector<Chunk> split_into_chunks(int64_t rows, int64_t vocab_size, int64_t bytes);

}  // namespace burnish::ops
