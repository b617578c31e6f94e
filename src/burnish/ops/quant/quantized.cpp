#include "burnish/ops/quant/quantized.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/ops/quant/codebook.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

using kernels::kCodebookSize;
using kernels::kPackedRun;
using kernels::kScaleGroup;

/// The most values that are held at once beside the codes: for a vendor's GEMM, and for ATen's ops
/// on the CPU, which need several copies.
constexpr int64_t kValuesOnDevice = int64_t{1} << 26;
constexpr int64_t kValuesOnHost = int64_t{1} << 20;
/// Above this, the kernels' rounding could overflow.
constexpr double kLargestWeight = 1e30;

int64_t pieces_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

/// The sizes of a stored row.
struct CodeLayout {
  CodeLayout(int64_t columns, const QuantFormat& format)
      : width(pieces_of(columns, kPackedRun) * kPackedRun),
        block(format.block_size > 0 ? std::min(format.block_size, width) : width),
        code_bytes(format.quant_type == QuantType::kInt8 ? width : width / 2) {
    require(format.block_size >= 0 && format.block_size % kPackedRun == 0,
            "A block of quantised weights cannot have {} elements. Use a multiple of {}, or 0 for "
            "whole rows.",
            format.block_size, kPackedRun);
    expect(columns > 0, "a quantised matrix cannot have {} columns", columns);
    blocks = pieces_of(width, block);
    // A row may start with the last scale of a group.
    if (format.double_quant) fields = kernels::kFactors + 1 + pieces_of(blocks - 1, kScaleGroup);
  }

  int64_t width;
  int64_t block;
  int64_t code_bytes;
  int64_t blocks = 0;
  int64_t fields = 0;
};

float top_level_of(QuantType code) {
  if (code == QuantType::kInt8) return 127;
  return code == QuantType::kInt4 ? 7 : 1;
}

/// x[rows, any] as [rows, pieces, size], with zeros at the end of each row.
Tensor in_pieces(const Tensor& x, int64_t size) {
  const int64_t pieces = pieces_of(x.size(1), size);
  return at::constant_pad_nd(x, {0, pieces * size - x.size(1)}).reshape({x.size(0), pieces, size});
}

/// Scales in 8 bits, and the fields of each row. Their mean is taken off first.
std::pair<Tensor, Tensor> narrow_scales(const Tensor& scales, int64_t fields) {
  const float* all = data<float>(scales);
  const int64_t count = scales.numel();
  // In one order, unlike ATen's sum.
  const auto offset =
      static_cast<float>(std::accumulate(all, all + count, 0.0) / static_cast<double>(count));
  const Tensor centred = in_pieces((scales - offset).view({1, -1}), kScaleGroup)[0];
  const Tensor factors = centred.abs().amax(1, true);
  const Tensor shares = centred * factors.clamp_min(kernels::kMinAbsmax).reciprocal_();

  Tensor groups = empty({scales.size(0), fields}, at::kFloat);
  const float* factor = data<float>(factors);
  float* own = data<float>(groups);
  for (int64_t first = 0; first < count; first += scales.size(1), own += fields) {
    own[kernels::kOffset] = offset;
    own[kernels::kPhase] = static_cast<float>(first % kScaleGroup);
    for (int64_t field = kernels::kFactors; field < fields; ++field) {
      own[field] =
          factor[std::min(first / kScaleGroup + field - kernels::kFactors, factors.numel() - 1)];
    }
  }
  return {nearest_scale_index(shares.view({-1}).narrow(0, 0, count)).view(scales.sizes()), groups};
}

void encode_plain(const Tensor& values, QuantType code, int64_t block, const Tensor& codes,
                  const Tensor& scales) {
  const Tensor x = in_pieces(values.to(at::kFloat), block);
  const Tensor size = x.abs().amax(2, true);
  const Tensor scale = (size / top_level_of(code)).masked_fill_(size.lt(kernels::kMinAbsmax), 0);
  const Tensor divisor = scale.masked_fill(scale.eq(0), 1);
  scales.copy_(scale.squeeze(2));
  const Tensor chosen =
      top_level_of(code) > 1
          ? (x / divisor).round_().to(at::kInt) + (code == QuantType::kInt4 ? kCodebookSize / 2 : 0)
          : nearest_index((x * divisor.reciprocal()).contiguous(), codebook_of(code));
  if (code == QuantType::kInt8) {
    codes.view(at::kChar).copy_(chosen.flatten(1).narrow(1, 0, codes.size(1)));
    return;
  }
  const Tensor runs =
      chosen.flatten(1).narrow(1, 0, 2 * codes.size(1)).unflatten(1, {-1, 2, kPackedRun / 2});
  codes.copy_((runs.select(2, 0) + runs.select(2, 1) * kCodebookSize).flatten(1));
}

void encode_weights(const Tensor& values, const QuantFormat& format, const Tensor& codes,
                    const Tensor& scales) {
  const CodeLayout layout(values.size(1), format);
  const Tensor x =
      with_dense_rows(values.scalar_type() == at::kBFloat16 ? values : values.to(at::kFloat));
  if (!has_fused_kernel(Op::kQuantized, x))
    return encode_plain(x, format.quant_type, layout.block, codes, scales);
  const Tensor levels =
      format.quant_type == QuantType::kInt8 ? Tensor() : codebook_of(format.quant_type);
  KernelGuard(x)->quantize_weights({x.size(0),
                                    matrix(x),
                                    {x.size(1), layout.block, layout.blocks, data<uint8_t>(codes),
                                     layout.code_bytes, data<float>(levels), data<float>(scales)},
                                    top_level_of(format.quant_type)});
}

Tensor looked_up(const Tensor& table, const Tensor& places) {
  return table.index_select(0, places.to(at::kInt).flatten()).view(places.sizes());
}

/// The rows that a product or a conversion takes at once.
int64_t rows_at_once(int64_t columns, at::Device device) {
  // A vendor's GEMM is quickest on whole tiles.
  const int64_t rows = (device.is_cpu() ? kValuesOnHost : kValuesOnDevice) / columns;
  return std::max<int64_t>(rows > 256 ? rows / 256 * 256 : rows, 1);
}

void gemm_by_stretches(const Tensor& out, const Tensor& x, const QuantizedMatrix& w,
                       bool transposed, const GemmOptions& options) {
  const int64_t step = rows_at_once(w.size(1), w.device());
  // Sums over several stretches stay in fp32 until the last.
  const Tensor sums = transposed || w.size(0) <= step ? out : out.to(at::kFloat);
  for (int64_t first = 0; first == 0 || first < w.size(0); first += step) {
    const int64_t count = std::min(step, w.size(0) - first);
    const Tensor values = w.dequantize_rows(first, count, x.scalar_type());
    if (transposed) {
      const Tensor bias = options.bias.defined() ? options.bias.narrow(0, first, count) : Tensor();
      gemm_into(out.narrow(1, first, count), x, values.t(),
                {bias, options.alpha, options.accumulate});
    } else {
      gemm_into(sums, x.narrow(1, first, count), values,
                first == 0 ? options : GemmOptions{.alpha = options.alpha, .accumulate = true});
    }
  }
  if (!sums.is_same(out)) out.copy_(sums);
}

}  // namespace

QuantizedMatrix::QuantizedMatrix(int64_t rows, int64_t columns, QuantFormat format,
                                 at::Device device)
    : columns_(columns), format_(format) {
  const CodeLayout layout(columns, format);
  const at::TensorOptions floats = at::TensorOptions(device).dtype(at::kFloat);
  data_ = zeros({rows, layout.code_bytes}, floats.dtype(at::kByte));
  scales_ = zeros({rows, layout.blocks}, format.double_quant ? data_.options() : floats);
  if (format.quant_type != QuantType::kInt8) codebook_ = codebook_of(format.quant_type).to(device);
  if (format.double_quant) {
    groups_ = zeros({rows, layout.fields}, floats);
    scale_codebook_ = scale_codebook().to(device);
  }
}

QuantizedMatrix QuantizedMatrix::narrow(int64_t first, int64_t count) const {
  QuantizedMatrix part = *this;
  for (Tensor* rows : {&part.data_, &part.scales_, &part.groups_}) {
    if (rows->defined()) *rows = rows->narrow(0, first, count);
  }
  return part;
}

void QuantizedMatrix::expect_rows(int64_t first, int64_t count) const {
  expect(first >= 0 && count >= 0 && first + count <= size(0),
         "a quantised matrix of {} rows has no {} rows from row {} on", size(0), count, first);
}

kernels::QuantizedView QuantizedMatrix::view_from(int64_t row) const {
  const CodeLayout layout(columns_, format_);
  auto* scales = static_cast<char*>(dense_data(scales_, scales_.scalar_type()));
  return {.columns = columns_,
          .block_size = layout.block,
          .blocks_per_row = layout.blocks,
          .data = data<uint8_t>(data_) + row * layout.code_bytes,
          .stride = layout.code_bytes,
          .codebook = data<float>(codebook_),
          .scales = scales + row * layout.blocks * scales_.element_size(),
          .groups = data<float>(groups_) + row * layout.fields,
          .group_stride = layout.fields,
          .scale_codebook = data<float>(scale_codebook_)};
}

void QuantizedMatrix::quantize_rows(int64_t first_row, const Tensor& rows) {
  expect_shape("quantise: rows", rows, {-1, columns_});
  expect(rows.is_cpu() && rows.is_floating_point(), "quantise: expected floats on the CPU");
  const int64_t count = rows.size(0);
  expect_rows(first_row, count);
  if (count == 0) return;
  const NoGrad no_grad;
  const Tensor place = data_.narrow(0, first_row, count);
  const Tensor codes = place.is_cpu() ? place : empty(place.sizes(), at::kByte);
  Tensor scales = empty({count, scales_.size(1)}, at::kFloat);
  const int64_t step = rows_at_once(columns_, at::kCPU);
  for (int64_t first = 0; first < count; first += step) {
    const auto part = [&](const Tensor& all) { return all.slice(0, first, first + step); };
    encode_weights(part(rows), format_, part(codes), part(scales));
  }

  const Tensor sound = scales.amax(1).le(kLargestWeight / top_level_of(format_.quant_type));
  if (!sound.all().item<bool>()) {
    reject(
        "Row {} has a weight that is not finite, or is above {:g}, so it cannot be quantised. The "
        "weights are damaged: fetch or save them again.",
        sound.to(at::kByte).argmin().item<int64_t>(), kLargestWeight);
  }
  if (format_.double_quant) {
    const auto [bytes, groups] = narrow_scales(scales, groups_.size(1));
    groups_.narrow(0, first_row, count).copy_(groups);
    scales = bytes;
  }
  scales_.narrow(0, first_row, count).copy_(scales);
  if (!place.is_cpu()) place.copy_(codes);
}

Tensor QuantizedMatrix::dequantize_reference(int64_t first, int64_t count) const {
  Tensor scales = scales_.narrow(0, first, count);
  if (format_.double_quant) {
    const Tensor own = groups_.narrow(0, first, count);
    const Tensor places =
        own.narrow(1, kernels::kPhase, 1) + at::arange(scales.size(1), own.options());
    const Tensor factors =
        own.gather(1, (places / kScaleGroup).to(at::kLong) + int{kernels::kFactors});
    scales = looked_up(scale_codebook_, scales) * factors + own.narrow(1, kernels::kOffset, 1);
  }
  const Tensor codes = data_.narrow(0, first, count);
  const Tensor runs = codes.unflatten(1, {codes.size(1) / (kPackedRun / 2), kPackedRun / 2});
  const Tensor levels =
      format_.quant_type == QuantType::kInt8
          ? codes.view(at::kChar).to(at::kFloat)
          : looked_up(codebook_,
                      at::cat({runs & (kCodebookSize - 1), runs.bitwise_right_shift(4)}, 2))
                .flatten(1);
  const Tensor blocks = in_pieces(levels, CodeLayout(columns_, format_).block);
  return (blocks * scales.unsqueeze(2)).flatten(1).narrow(1, 0, columns_);
}

Tensor QuantizedMatrix::dequantize_rows(int64_t first, int64_t count, at::ScalarType type) const {
  expect_rows(first, count);
  Tensor values = empty({count, columns_}, data_.options().dtype(type));
  if (has_fused_kernel(Op::kQuantized, values)) {
    KernelGuard(values)->dequantize_weights({count, matrix(values), view_from(first)});
    return values;
  }
  const int64_t step = rows_at_once(columns_, at::kCPU);
  const bool through_fp32 = has_fused_kernel(Op::kQuantized, device(), at::kFloat);
  for (int64_t done = 0; done < count; done += step) {
    const int64_t size = std::min(step, count - done);
    values.narrow(0, done, size)
        .copy_(through_fp32 ? dequantize_rows(first + done, size, at::kFloat)
                            : dequantize_reference(first + done, size));
  }
  return values;
}

void gemm_into(const Tensor& out, const Tensor& x, const QuantizedMatrix& w, bool transposed,
               const GemmOptions& options) {
  const int64_t n = w.size(transposed ? 0 : 1);
  expect_shape("gemm: x", x, {-1, w.size(transposed ? 1 : 0)});
  expect_shape("gemm: out", out, {x.size(0), n});
  expect_shape("gemm: bias", options.bias, {n});
  const NoGrad no_grad;
  if (!x.is_cpu() || !has_fused_kernel(Op::kQuantized, x) || x.numel() == 0 || n == 0) {
    return gemm_by_stretches(out, x, w, transposed, options);
  }
  const Tensor a = with_dense_rows(x);
  const KernelGuard kernels(a);
  const kernels::QuantizedView codes = w.view_from(0);
  kernels->gemm({.m = a.size(0),
                 .n = n,
                 .k = a.size(1),
                 .a = matrix(a),
                 .quantized_b = &codes,
                 .c = matrix(out),
                 .b_transposed = transposed,
                 .bias = data<float>(options.bias),
                 .alpha = static_cast<float>(options.alpha),
                 .accumulate = options.accumulate});
}

}  // namespace burnish::ops
