#pragma once

#include <optional>

#include "burnish/store/safetensors.h"

/// Makes one tensor from those of several models, in fp32. No tensor is ever whole in memory: a
/// method that needs figures of the whole reads it more than once.
namespace burnish::weights {

enum class MergeMethod : uint8_t {
  kLinear,
  kSlerp,
  kModelStock,
  kPassthrough,
  // These work on each model's difference from the base.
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
  uint64_t seed = 0;  // of its random draws
};

struct TensorMerge {
  std::string name;
  MergeMethod method = MergeMethod::kLinear;
  std::optional<store::StoredTensor> base;
  std::vector<MergeInput> inputs;
  bool normalize = false;
  bool rescale = false;
  bool row_wise = false;  // Model Stock takes an angle for each row
  double lambda = 1;

  [[nodiscard]] const store::Shape& shape() const { return inputs.at(0).matrix.shape; }
};

/// Rows of a matrix that fit a core's cache.
struct RowBlock {
  int64_t index = 0;
  int64_t first = 0;
  int64_t count = 0;

  /// The caller may change them.
  [[nodiscard]] Tensor read(const store::StoredTensor& matrix) const;
};

int64_t block_rows(const store::Shape& shape);
int64_t block_count(const store::Shape& shape);
/// In parallel. Blocks do not depend on the number of threads.
void for_each_block(const store::Shape& shape, const std::function<void(const RowBlock&)>& body);

/// The sum of the products of two dense fp32 blocks. Unlike ATen's, it has one order on any number
/// of threads.
double deterministic_dot(const Tensor& a, const Tensor& b);

/// Gives a block of the result.
using BlockMerger = std::function<Tensor(const RowBlock&)>;

/// Nothing is read until rows are asked for.
store::TensorSource merged_source(TensorMerge blend, at::ScalarType type);

}  // namespace burnish::weights
