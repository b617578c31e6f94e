#pragma once

#include <optional>

#include "burnish/store/safetensors.h"

/// Merges one tensor across several models, in fp32. No tensor is ever fully in memory: a method
/// that needs whole-tensor statistics reads it more than once.
namespace burnish::weights {

enum class MergeMethod : uint8_t {
  kLinear,
  kSlerp,
  kModelStock,
  kPassthrough,
  // These operate on task vectors: each model's delta from the base.
  kTaskArithmetic,
  kTies,
  kDareLinear,
  kDareTies,
  kDellaLinear,
  kDella,
};

struct MergeInput {
  store::StoredTensor matrix;
  double weight = 1;
  double density = 1;
  double epsilon = 0;
  uint64_t seed = 0;  // for the random masks of DARE and DELLA
};

struct TensorMerge {
  std::string name;
  MergeMethod method = MergeMethod::kLinear;
  std::optional<store::StoredTensor> base;
  std::vector<MergeInput> inputs;
  bool normalize = false;
  bool rescale = false;
  bool row_wise = false;  // Model Stock computes an angle for each row
  double lambda = 1;

  [[nodiscard]] const store::Shape& shape() const { return inputs.at(0).matrix.shape; }
};

/// A block of matrix rows that fits in a core's cache.
struct RowBlock {
  int64_t index = 0;
  int64_t first = 0;
  int64_t count = 0;

  /// Returns an fp32 copy that the caller may modify.
  [[nodiscard]] Tensor read(const store::StoredTensor& matrix) const;
};

int64_t block_rows(const store::Shape& shape);
int64_t block_count(const store::Shape& shape);
/// Runs in parallel. The blocks do not depend on the thread count.
void for_each_block(const store::Shape& shape, const std::function<void(const RowBlock&)>& body);

/// The dot product of two dense fp32 blocks. Unlike ATen's, its summation order does not depend on
/// the thread count.
double deterministic_dot(const Tensor& a, const Tensor& b);

/// Computes one block of the result.
using BlockMerger = std::function<Tensor(const RowBlock&)>;

/// Lazy: nothing is read until rows are requested.
store::TensorSource merged_source(TensorMerge merge, at::ScalarType dtype);

}  // namespace burnish::weights
