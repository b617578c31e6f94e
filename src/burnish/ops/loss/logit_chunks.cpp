#include "burnish/ops/loss/logit_chunks.h"

#include <algorithm>
#include <utility>

#include "burnish/ops/runtime/device.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

/// An odd number of cache lines, or a vocabulary such as 49,152 would put every row's share of a
/// tile in the same cache set.
int64_t stride_for(int64_t classes, int64_t element_size) {
  const int64_t line = 64 / element_size;
  return ((classes + line - 1) / line | 1) * line;
}

}  // namespace

int64_t logit_chunk_bytes(at::Device device) {
  return logit_chunk_bytes(
      device, !is_gpu(device) || has_fused_kernel(Op::kCrossEntropy, device, at::kFloat));
}

int64_t logit_chunk_bytes(at::Device device, bool is_fused) {
  // Each chunk reads and writes the head's whole fp32 gradient. On an H100 that takes as long as
  // the arithmetic of about 900 rows, and 2 GiB hold 3,500 rows of a 152,000-token vocabulary. The
  // twin needs several times its chunk.
  return is_gpu(device) && is_fused ? int64_t{2} << 30 : int64_t{96} << 20;
}

Tensor empty_logits(int64_t rows, int64_t classes, const at::TensorOptions& options) {
  const auto element_size = static_cast<int64_t>(options.dtype().itemsize());
  return empty({rows, stride_for(classes, element_size)}, options).narrow(1, 0, classes);
}

Tensor gradient_buffer_for(const Tensor& logits, at::ScalarType type) {
  const bool fits = std::cmp_less_equal(c10::elementSize(type), logits.element_size());
  return fits ? logits.view(type).narrow(1, 0, logits.size(1))
              : empty(logits.sizes(), logits.options().dtype(type));
}

std::vector<Chunk> split_into_chunks(int64_t rows, int64_t classes, int64_t bytes) {
  const int64_t most_rows = std::max<int64_t>(bytes / (4 * stride_for(classes, 4)), 1);
  const int64_t count = (rows + most_rows - 1) / most_rows;
  std::vector<Chunk> chunks;
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    const int64_t first = rows * chunk / count;
    chunks.push_back({first, rows * (chunk + 1) / count - first});
  }
  return chunks;
}

}  // namespace burnish::ops
