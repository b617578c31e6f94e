#pragma once

#include "burnish/core/fields.h"
#include "burnish/store/safetensors.h"

/// Weights as small codes times a scale for each group of a row, in the layout of
/// compressed-tensors.
namespace burnish::weights {

struct QuantScheme {
  /// With kInt8Both, servers round activations too, and so can multiply whole numbers.
  enum Format : uint8_t { kInt8, kInt4, kFp8, kW8A8 };
  Format format = kInt8;
  int64_t group_size = 0;  // columns to a scale; 0 for the whole row
  at::ScalarType scale_dtype = at::kFloat;

  [[nodiscard]] int64_t bits() const { return format == kInt4 ? 4 : 8; }
  [[nodiscard]] bool is_packed() const { return format == kInt8 || format == kInt4; }
  /// Integer codes run from minus this to one below it.
  [[nodiscard]] float half_range() const { return format == kInt4 ? 8 : 128; }
  [[nodiscard]] int64_t num_groups(int64_t columns) const {
    return group_size > 0 ? columns / group_size : 1;
  }

  /// fp32 [rows, groups], exact in `scale_type`: what fits `reach` times each group's largest
  /// value.
  [[nodiscard]] Tensor scales(const Tensor& rows, double reach = 1) const;
  /// The nearest codes, as fp32 of the rows' shape.
  [[nodiscard]] Tensor quantize(const Tensor& rows, const Tensor& scales) const;
  /// Such codes as a file holds them.
  [[nodiscard]] Tensor pack(const Tensor& codes) const;
  /// A model's quantization_config, given the linear modules that stay in floats.
  [[nodiscard]] Json config(const std::vector<std::string>& ignored) const;
};

/// What codes stand for.
Tensor dequantize(const Tensor& codes, const Tensor& scales);

struct PackedWeight {
  Tensor packed;
  Tensor scales;
};

/// The tensors that stand for the matrix `name`. `rows` quantises some of its rows.
std::vector<store::TensorSource> compressed_sources(
    const std::string& name, const store::Shape& shape, const QuantScheme& scheme,
    const std::function<PackedWeight(int64_t first, int64_t count)>& rows);

}  // namespace burnish::weights
