#include "burnish/optim/state_quantization.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <span>

#include "burnish/ops/optim/master_weight.h"
#include "burnish/ops/runtime/operands.h"

namespace burnish::optim {
namespace {

int64_t code_bytes(int64_t count, int bits) { return (count * bits + 7) / 8; }

int64_t field_bytes(int64_t rows, int64_t columns, int bits) {
  return bits == 0 ? 0
                   : (int64_t{4} << bits) + 2 * (rows + columns) + code_bytes(rows * columns, bits);
}

/// Each code starts at the lowest free bit.
Tensor pack_codes(const Tensor& codes, int bits) {
  Tensor packed = ops::empty({code_bytes(codes.numel(), bits)}, at::kByte);
  uint8_t* out = ops::data<uint8_t>(packed);
  unsigned pending = 0;
  int held = 0;
  for (const int64_t code : std::span(ops::data<int64_t>(codes), codes.numel())) {
    pending |= static_cast<unsigned>(code) << held;
    for (held += bits; held >= 8; held -= 8, pending >>= 8) *out++ = static_cast<uint8_t>(pending);
  }
  if (held > 0) *out = static_cast<uint8_t>(pending);
  return packed;
}

Tensor unpack_codes(const Tensor& packed, int64_t count, int bits) {
  Tensor codes = ops::empty({count}, at::kLong);
  const uint8_t* in = ops::data<uint8_t>(packed);
  unsigned pending = 0;
  int held = 0;
  for (int64_t& code : std::span(ops::data<int64_t>(codes), count)) {
    for (; held < bits; held += 8) pending |= unsigned{*in++} << held;
    code = pending & ((1U << bits) - 1);
    pending >>= bits;
    held -= bits;
  }
  return codes;
}

constexpr int64_t kExponents = 256;

Tensor exponents_of(const Tensor& bf16) {
  return bf16.flatten().view(at::kShort).to(at::kLong).bitwise_right_shift_(7).bitwise_and_(0xff);
}

Tensor raw(const Tensor& x) { return x.flatten().view(at::kByte); }

Tensor divided(const Tensor& x, const Tensor& by) { return x / by.masked_fill(by.eq(0), 1); }

/// values[i, j] is about row[i] * column[j] * table[code[i, j]].
struct Field {
  Tensor table;   // fp32 [2^bits]
  Tensor row;     // bf16 [rows, 1]
  Tensor column;  // bf16 [1, columns]
  Tensor codes;   // int64 [rows * columns]

  [[nodiscard]] Tensor estimate() const { return row.to(at::kFloat) * column.to(at::kFloat); }
  [[nodiscard]] Tensor values() const {
    return table.index_select(0, codes).view({row.numel(), -1}) * estimate();
  }
  [[nodiscard]] Tensor bytes(int bits) const {
    return at::cat({raw(table), raw(row), raw(column), pack_codes(codes, bits)});
  }

  static Field read(const Tensor& bytes, int64_t rows, int64_t columns, int bits) {
    const Tensors parts = bytes.split_with_sizes(
        {int64_t{4} << bits, 2 * rows, 2 * columns, code_bytes(rows * columns, bits)});
    // Copied, to be aligned.
    return {parts[0].clone().view(at::kFloat), parts[1].clone().view(at::kBFloat16).unsqueeze(1),
            parts[2].clone().view(at::kBFloat16).unsqueeze(0),
            unpack_codes(parts[3], rows * columns, bits)};
  }

  /// Squares are binned by their logarithm, and other values evenly. A code stands for the mean of
  /// its bin, so the outermost bins cover any outliers without bias.
  static Field fit(const Tensor& values, bool squares, int bits) {
    const Tensor sizes = squares ? values : values.abs();
    Field field{.row = sizes.mean(1, true).to(at::kBFloat16)};
    field.column = divided(sizes, field.row.to(at::kFloat)).mean(0, true).to(at::kBFloat16);
    const Tensor estimate = field.estimate();
    const Tensor rest = divided(values, estimate).flatten();
    const int64_t levels = int64_t{1} << bits;
    // In octaves, or mean magnitudes. Few bins suit the bulk, and many reach the tails too.
    const double step =
        (squares ? 1.5 : 0.75) / std::pow(squares ? 1.5 : 1.65, bits - (squares ? 2 : 3));
    field.codes = ((squares ? rest.log2() : rest) / step)
                      .floor_()
                      .add_(levels / 2)
                      .nan_to_num_()
                      .clamp_(0, levels - 1)
                      .to(at::kLong);
    const auto total = [&](const Tensor& x) {
      return field.codes.bincount(x.to(at::kDouble), levels);
    };
    field.table = (total(rest) / total(estimate.flatten().sign()).clamp_min(1)).to(at::kFloat);
    return field;
  }
};

}  // namespace

int64_t MomentQuantizer::bytes(int64_t rows, int64_t columns) const {
  return field_bytes(rows, columns, exp_avg_sq_bits) + field_bytes(rows, columns, exp_avg_bits);
}

Tensor MomentQuantizer::pack(const MomentRows& block) const {
  const Tensor mean = block.exp_avg.cpu().contiguous();
  if (exp_avg_sq_bits == 0) return Field::fit(mean, false, exp_avg_bits).bytes(exp_avg_bits);
  const Field variance = Field::fit(block.exp_avg_sq.cpu().contiguous(), true, exp_avg_sq_bits);
  const Field ratio = Field::fit(divided(mean, variance.values().sqrt_()), false, exp_avg_bits);
  return at::cat({variance.bytes(exp_avg_sq_bits), ratio.bytes(exp_avg_bits)});
}

MomentRows MomentQuantizer::unpack(const Tensor& bytes, int64_t rows, int64_t columns) const {
  const int64_t split = field_bytes(rows, columns, exp_avg_sq_bits);
  const Tensor mean = Field::read(bytes.slice(0, split), rows, columns, exp_avg_bits).values();
  if (exp_avg_sq_bits == 0) return {mean, {}};
  const Tensor variance =
      Field::read(bytes.slice(0, 0, split), rows, columns, exp_avg_sq_bits).values();
  return {mean * variance.sqrt(), variance};
}

int64_t RemainderQuantizer::bytes(int64_t rows, int64_t columns) const {
  return 2 * kExponents + field_bytes(rows, columns, bits);
}

Tensor RemainderQuantizer::pack(const Tensor& weights) const {
  const Tensor exact = weights.cpu().contiguous();
  const Tensor nearest = ops::nearest_bf16(exact);
  const Tensor exponents = exponents_of(nearest);
  const Tensor remainder = (exact - nearest).nan_to_num_(0, 0, 0).flatten();
  const Tensor factors =
      divided(exponents.bincount(remainder.abs(), kExponents), exponents.bincount({}, kExponents))
          .to(at::kBFloat16);
  const Tensor sizes = factors.to(at::kFloat).index_select(0, exponents);
  const Field field = Field::fit(divided(remainder, sizes).view(exact.sizes()), false, bits);
  // The means of bins shrink what they stand for, which would undo that share of the training.
  const Tensor coded = field.values().flatten() * sizes;
  // Row by row, so that the order of addition does not depend on the number of threads.
  const auto total = [&](const Tensor& x) { return x.view(exact.sizes()).sum(1).sum(); };
  field.table.mul_(divided(total(remainder.square()), total(remainder * coded)));
  return at::cat({raw(factors), field.bytes(bits)});
}

Tensor RemainderQuantizer::unpack(const Tensor& bytes, const Tensor& nearest) const {
  const Tensor factors =
      bytes.slice(0, 0, 2 * kExponents).clone().view(at::kBFloat16).to(at::kFloat);
  const Tensor rest =
      Field::read(bytes.slice(0, 2 * kExponents), nearest.size(0), nearest.size(1), bits).values();
  const Tensor base = nearest.to(at::kFloat);
  const Tensor sum =
      base + rest * factors.index_select(0, exponents_of(nearest)).view(rest.sizes());
  const Tensor low_bits = (sum.view(at::kInt) - base.view(at::kInt)).clamp_(-0x8000, 0x7fff);
  // Zero has no values below it to count down to.
  return base.where(base.eq(0), (base.view(at::kInt) + low_bits).view(at::kFloat));
}

}  // namespace burnish::optim
