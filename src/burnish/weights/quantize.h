#pragma once

#include "burnish/core/fields.h"
#include "burnish/store/safetensors.h"

/// Symmetric weight quantization, per channel or per group, in the compressed-tensors format.
namespace burnish::weights {

struct QuantScheme {
  /// With kW8A8, the server also quantizes activations, and can use int8 GEMMs.
  enum Format : uint8_t { kInt8, kInt4, kFp8, kW8A8 };
  Format format = kInt8;
  int64_t group_size = 0;  // columns per scale; 0 for per-channel
  at::ScalarType scale_dtype = at::kFloat;

  [[nodiscard]] int64_t bits() const { return format == kInt4 ? 4 : 8; }
  [[nodiscard]] bool is_packed() const { return format == kInt8 || format == kInt4; }
  /// Integer values lie in [-half_range, half_range - 1].
  [[nodiscard]] float half_range() const { return format == kInt4 ? 8 : 128; }
  [[nodiscard]] int64_t num_groups(int64_t columns) const {
    return group_size > 0 ? columns / group_size : 1;
  }

  /// fp32 [rows, groups], exactly representable in `scale_dtype`. They cover `clip_ratio` times
  /// each group's absmax.
  [[nodiscard]] Tensor scales(const Tensor& rows, double clip_ratio = 1) const;
  /// Round-to-nearest. The result is fp32, in the shape of `rows`.
  [[nodiscard]] Tensor quantize(const Tensor& rows, const Tensor& scales) const;
  /// Converts quantized values to their storage format.
  [[nodiscard]] Tensor pack(const Tensor& quantized) const;
  /// The model's quantization_config. `ignored` lists the linear layers that stay unquantized.
  [[nodiscard]] Json config(const std::vector<std::string>& ignored) const;
};

Tensor dequantize(const Tensor& quantized, const Tensor& scales);

struct PackedWeight {
  Tensor packed;
  Tensor scales;
};

/// The checkpoint tensors for the weight `name`. `rows` quantizes a range of its rows.
std::vector<store::TensorSource> compressed_sources(
    const std::string& name, const store::Shape& shape, const QuantScheme& scheme,
    const std::function<PackedWeight(int64_t first, int64_t count)>& rows);

}  // namespace burnish::weights
