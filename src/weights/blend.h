#pragma once

#include <optional>

#include "burnish/store/safetensors.h"

/// Makes one tensor from those of several models, in fp32. No tensor is ever whole in memory: a
/// method that needs figures of the whole reads it more than once.
namespace burnish::weights {

enum class Method : uint8_t {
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

struct Ingredient {
  store::StoredTensor matrix;
  double weight = 1;
  double density = 1;
  double epsilon = 0;
  uint64_t key = 0;  // of its random draws
};

struct Blend {
  std::string name;
  Method method = Method::kLinear;
  std::optional<store::StoredTensor> base;
  std::vector<Ingredient> others;
  bool normalize = false;
  bool rescale = false;
  bool by_row = false;  // Model Stock takes an angle for each row
  double lambda = 1;

  [[nodiscard]] const store::Shape& shape() const { return others.at(0).matrix.shape; }
};

/// Rows of a matrix that fit a core's cache.
struct Block {
  int64_t index = 0;
  int64_t first = 0;
  int64_t count = 0;

  /// The caller may change them.
  [[nodiscard]] Tensor read(const store::StoredTensor& matrix) const;
};

int64_t block_rows(const store::Shape& shape);
int64_t block_count(const store::Shape& shape);
/// In parallel. Blocks do not depend on the number of threads.
void for_each_block(const store::Shape& shape, const std::function<void(const Block&)>& body);

/// The sum of the products of two dense fp32 blocks. Unlike ATen's, it has one order on any number
/// of threads.
double sum_of_products(const Tensor& a, const Tensor& b);

/// Gives a block of the result.
using Mixer = std::function<Tensor(const Block&)>;

/// Nothing is read until rows are asked for.
store::TensorSource blended(Blend blend, at::ScalarType type);

}  // namespace burnish::weights
