#pragma once

#include "burnish/ops/linear/gemm.h"

namespace burnish::kernels {
struct QuantizedView;
}

namespace burnish::ops {

/// A value is its code's level times its block's scale, in fp32.
///
///   int8, int4: the scale is the block's largest size over 127 or 7, and the level is the whole
///               number nearest to value / scale, with ties to even.
///   NF4, FP4:   the scale is the largest size, and the 16 levels are bitsandbytes'.
enum class QuantType : uint8_t { kInt8, kInt4, kNf4, kFp4 };

struct QuantFormat {
  QuantType quant_type = QuantType::kNf4;
  /// Successive elements of a row that share a scale: a multiple of 32, or 0 for the whole row. A
  /// row's last block may be short.
  int64_t block_size = 64;
  bool double_quant = false;  // the scales are held in 8 bits

  bool operator==(const QuantFormat&) const = default;
};

/// A frozen matrix [rows, columns] as codes and scales. Copies share their memory.
class QuantizedMatrix {
 public:
  /// All zeros, until it is filled.
  QuantizedMatrix(int64_t rows, int64_t columns, QuantFormat format, at::Device device);

  /// Quantises rows of any float type that lie on the CPU, and refuses values that are not finite.
  /// With double quantisation, a call has its own offset and groups of 256 scales, as a tensor has
  /// in bitsandbytes.
  void quantize_rows(int64_t first_row, const Tensor& rows);
  /// The values of some rows, on the matrix's device.
  [[nodiscard]] Tensor dequantize_rows(int64_t first, int64_t count, at::ScalarType type) const;

  /// Some rows, in the same memory.
  [[nodiscard]] QuantizedMatrix narrow(int64_t first, int64_t count) const;

  /// The rows for 0, and the columns for 1.
  [[nodiscard]] int64_t size(int64_t dim) const { return dim == 0 ? data_.size(0) : columns_; }
  [[nodiscard]] at::Device device() const { return data_.device(); }

 private:
  friend void gemm_into(const Tensor& out, const Tensor& x, const QuantizedMatrix& w,
                        bool transposed, const GemmOptions& options);

  void expect_rows(int64_t first, int64_t count) const;
  [[nodiscard]] kernels::QuantizedView view_from(int64_t row) const;
  [[nodiscard]] Tensor dequantize_reference(int64_t first, int64_t count) const;

  int64_t columns_;
  QuantFormat format_;
  Tensor data_;
  Tensor scales_;
  Tensor codebook_;  // only for 4 bits
  Tensor groups_;    // this and the next only with double quantisation
  Tensor scale_codebook_;
};

/// out = x w' if `transposed`, and else x w, with w's values rounded to x's type. The rest is as in
/// the dense product.
void gemm_into(const Tensor& out, const Tensor& x, const QuantizedMatrix& w, bool transposed,
               const GemmOptions& options = {});

}  // namespace burnish::ops
