#include "burnish/optim/state_quantization.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <span>

#include "burnish/ops/optim/master_weight.h"
#include "burnish/ops/runtime/operands.h"

namespace burnish::optim {
namespace {

int64_t index_bytes(int64_t count, int bits) { return (count * bits + 7) / 8; }

int64_t factored_bytes(int64_t rows, int64_t columns, int bits) {
  return bits == 0
             ? 0
             : (int64_t{4} << bits) + 2 * (rows + columns) + index_bytes(rows * columns, bits);
}

/// Packs `bits`-bit indices, least significant bit first.
Tensor pack_indices(const Tensor& indices, int bits) {
  Tensor packed = ops::empty({index_bytes(indices.numel(), bits)}, at::kByte);
  uint8_t* out = ops::data<uint8_t>(packed);
  unsigned pending = 0;
  int pending_bits = 0;
  for (const int64_t index : std::span(ops::data<int64_t>(indices), indices.numel())) {
    pending |= static_cast<unsigned>(index) << pending_bits;
    for (pending_bits += bits; pending_bits >= 8; pending_bits -= 8, pending >>= 8)
      *out++ = static_cast<uint8_t>(pending);
  }
  if (pending_bits > 0) *out = static_cast<uint8_t>(pending);
  return packed;
}

Tensor unpack_indices(const Tensor& packed, int64_t count, int bits) {
  Tensor indices = ops::empty({count}, at::kLong);
  const uint8_t* in = ops::data<uint8_t>(packed);
  unsigned pending = 0;
  int pending_bits = 0;
  for (int64_t& index : std::span(ops::data<int64_t>(indices), count)) {
    for (; pending_bits < bits; pending_bits += 8) pending |= unsigned{*in++} << pending_bits;
    index = pending & ((1U << bits) - 1);
    pending >>= bits;
    pending_bits -= bits;
  }
  return indices;
}

constexpr int64_t kExponents = 256;

Tensor exponents_of(const Tensor& bf16) {
  return bf16.flatten().view(at::kShort).to(at::kLong).bitwise_right_shift_(7).bitwise_and_(0xff);
}

Tensor as_bytes(const Tensor& x) { return x.flatten().view(at::kByte); }

Tensor safe_divide(const Tensor& x, const Tensor& by) { return x / by.masked_fill(by.eq(0), 1); }

/// values[i, j] is about row[i] * column[j] * codebook[indices[i, j]].
struct FactoredMatrix {
  Tensor codebook;  // fp32 [2^bits]
  Tensor row;       // bf16 [rows, 1]
  Tensor column;    // bf16 [1, columns]
  Tensor indices;   // int64 [rows * columns]

  [[nodiscard]] Tensor estimate() const { return row.to(at::kFloat) * column.to(at::kFloat); }
  [[nodiscard]] Tensor values() const {
    return codebook.index_select(0, indices).view({row.numel(), -1}) * estimate();
  }
  [[nodiscard]] Tensor bytes(int bits) const {
    return at::cat(
        {as_bytes(codebook), as_bytes(row), as_bytes(column), pack_indices(indices, bits)});
  }

  static FactoredMatrix read(const Tensor& bytes, int64_t rows, int64_t columns, int bits) {
    const Tensors parts = bytes.split_with_sizes(
        {int64_t{4} << bits, 2 * rows, 2 * columns, index_bytes(rows * columns, bits)});
    // Copied, to be aligned.
    return {parts[0].clone().view(at::kFloat), parts[1].clone().view(at::kBFloat16).unsqueeze(1),
            parts[2].clone().view(at::kBFloat16).unsqueeze(0),
            unpack_indices(parts[3], rows * columns, bits)};
  }

  /// Squares are binned by their logarithm, and other values uniformly. A codebook entry is the
  /// mean of its bin, so the outermost bins absorb outliers without bias.
  static FactoredMatrix fit(const Tensor& values, bool squares, int bits) {
    const Tensor sizes = squares ? values : values.abs();
    FactoredMatrix factored{.row = sizes.mean(1, true).to(at::kBFloat16)};
    factored.column =
        safe_divide(sizes, factored.row.to(at::kFloat)).mean(0, true).to(at::kBFloat16);
    const Tensor estimate = factored.estimate();
    const Tensor residual = safe_divide(values, estimate).flatten();
    const int64_t levels = int64_t{1} << bits;
    // The bin width, in octaves or mean magnitudes. With more bits, the bins reach further into the
    // tails.
    const double step =
        (squares ? 1.5 : 0.75) / std::pow(squares ? 1.5 : 1.65, bits - (squares ? 2 : 3));
    factored.indices = ((squares ? residual.log2() : residual) / step)
                           .floor_()
                           .add_(levels / 2)
                           .nan_to_num_()
                           .clamp_(0, levels - 1)
                           .to(at::kLong);
    const auto total = [&](const Tensor& x) {
      return factored.indices.bincount(x.to(at::kDouble), levels);
    };
    factored.codebook =
        (total(residual) / total(estimate.flatten().sign()).clamp_min(1)).to(at::kFloat);
    return factored;
  }
};

}  // namespace

int64_t MomentQuantizer::bytes(int64_t rows, int64_t columns) const {
  return factored_bytes(rows, columns, exp_avg_sq_bits) +
         factored_bytes(rows, columns, exp_avg_bits);
}

Tensor MomentQuantizer::pack(const MomentRows& block) const {
  const Tensor mean = block.exp_avg.cpu().contiguous();
  if (exp_avg_sq_bits == 0)
    return FactoredMatrix::fit(mean, false, exp_avg_bits).bytes(exp_avg_bits);
  const FactoredMatrix variance =
      FactoredMatrix::fit(block.exp_avg_sq.cpu().contiguous(), true, exp_avg_sq_bits);
  const FactoredMatrix ratio =
      FactoredMatrix::fit(safe_divide(mean, variance.values().sqrt_()), false, exp_avg_bits);
  return at::cat({variance.bytes(exp_avg_sq_bits), ratio.bytes(exp_avg_bits)});
}

MomentRows MomentQuantizer::unpack(const Tensor& bytes, int64_t rows, int64_t columns) const {
  const int64_t split = factored_bytes(rows, columns, exp_avg_sq_bits);
  const Tensor mean =
      FactoredMatrix::read(bytes.slice(0, split), rows, columns, exp_avg_bits).values();
  if (exp_avg_sq_bits == 0) return {mean, {}};
  const Tensor variance =
      FactoredMatrix::read(bytes.slice(0, 0, split), rows, columns, exp_avg_sq_bits).values();
  return {mean * variance.sqrt(), variance};
}

int64_t RemainderQuantizer::bytes(int64_t rows, int64_t columns) const {
  return 2 * kExponents + factored_bytes(rows, columns, bits);
}

Tensor RemainderQuantizer::pack(const Tensor& weights) const {
  const Tensor exact = weights.cpu().contiguous();
  const Tensor nearest = ops::nearest_bf16(exact);
  const Tensor exponents = exponents_of(nearest);
  const Tensor remainder = (exact - nearest).nan_to_num_(0, 0, 0).flatten();
  const Tensor factors = safe_divide(exponents.bincount(remainder.abs(), kExponents),
                                     exponents.bincount({}, kExponents))
                             .to(at::kBFloat16);
  const Tensor sizes = factors.to(at::kFloat).index_select(0, exponents);
  const FactoredMatrix factored =
      FactoredMatrix::fit(safe_divide(remainder, sizes).view(exact.sizes()), false, bits);
  // Replacing values by bin means shrinks them, which would undo part of the training. Rescale.
  const Tensor dequantized = factored.values().flatten() * sizes;
  // Row by row, so that the order of addition does not depend on the number of threads.
  const auto total = [&](const Tensor& x) { return x.view(exact.sizes()).sum(1).sum(); };
  factored.codebook.mul_(safe_divide(total(remainder.square()), total(remainder * dequantized)));
  return at::cat({as_bytes(factors), factored.bytes(bits)});
}

Tensor RemainderQuantizer::unpack(const Tensor& bytes, const Tensor& nearest) const {
  const Tensor factors =
      bytes.slice(0, 0, 2 * kExponents).clone().view(at::kBFloat16).to(at::kFloat);
  const Tensor residual =
      FactoredMatrix::read(bytes.slice(0, 2 * kExponents), nearest.size(0), nearest.size(1), bits)
          .values();
  const Tensor base = nearest.to(at::kFloat);
  const Tensor sum =
      base + residual * factors.index_select(0, exponents_of(nearest)).view(residual.sizes());
  const Tensor low_bits = (sum.view(at::kInt) - base.view(at::kInt)).clamp_(-0x8000, 0x7fff);
  // Subtracting from the bit pattern of zero would wrap around.
  return base.where(base.eq(0), (base.view(at::kInt) + low_bits).view(at::kFloat));
}

}  // namespace burnish::optim
