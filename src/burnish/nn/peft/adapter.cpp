#include "burnish/nn/peft/adapter.h"

#include <ATen/ops/kron.h>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {
namespace {

/// LoRA (Hu et al., 2021): y += scale * dropout(x) A' B'
class Lora : public Adapter {
 public:
  Lora(Parameters& parameters, const Target& target, const LoraSpec& spec) : Adapter(target, spec) {
    const auto declare = [&](const auto& name, bool is_frozen) {
      const ParamTraits down{.is_frozen = is_frozen};
      const ParamTraits up{.is_frozen = is_frozen, .lr_group = ParamTraits::kLoraB};
      FlatBuffer& buffer = parameters.adapters;
      pairs_.push_back(
          {buffer.add({{name(target.module, 'A'), spec.rank, {}, down}}, target.in_features, false,
                      sharding_if(Sharding::kRowParallel, target.sharding)),
           buffer.add({{name(target.module, 'B'), target.part.rows, target.part.blocks, up}},
                      spec.rank, false, sharding_if(Sharding::kColumnParallel, target.sharding))});
    };
    declare(lora_weight_name, false);
    if (spec.subtracts_init) declare(lora_init_name, true);
    if (spec.lora_bias) bias_ = declare_vector(parameters, ".lora_B.bias", target.part.rows);
  }

  void add_factors(std::vector<ops::LoraWeights>& factors,
                   const ForwardContext& ctx) const override {
    factors.push_back(
        {target_.outputs.first, *pairs_[0].down, *pairs_[0].up, spec_.scale, dropout(ctx)});
    if (spec_.subtracts_init)
      factors.push_back(
          {target_.outputs.first, {pairs_[1].down->value}, {pairs_[1].up->value}, spec_.scale});
  }

  [[nodiscard]] Tensor postprocess(const Tensor& y, const Tensor& /*x*/,
                                   const ops::LinearWeights& /*base*/,
                                   const ForwardContext& /*ctx*/) const override {
    return y.add(ops::leaf(*bias_), spec_.scale).to(y.dtype());
  }

  void add_merge_fns(MergeFns& merges) const override {
    merges[target_.part.name + ".weight"] = std::bind_front(&Lora::merge_into, this);
    if (bias_ == nullptr) return;
    merges[target_.part.name + ".bias"] = [this](int64_t /*first*/, const Tensor& row) {
      row.add_(bias_->value, spec_.scale);
    };
  }

 protected:
  struct Pair {
    const ops::Weight* down;
    const ops::Weight* up;
  };

  void merge_into(int64_t first, const Tensor& rows) const {
    // Uses the same GEMM as QAT's forward pass, so that both quantize identical values.
    const Tensor dense = rows.contiguous();
    for (const auto& [down, up] : pairs_)
      ops::gemm_into(dense, up->value.narrow(0, first, rows.size(0)), down->value,
                     {.alpha = spec_.scale, .accumulate = true});
    if (!dense.is_same(rows)) rows.copy_(dense);
  }

  std::vector<Pair> pairs_;
  const ops::Weight* bias_ = nullptr;
};

/// DoRA (Liu et al., 2024): each row of W + sBA is rescaled to a learned magnitude.
class Dora final : public Lora {
 public:
  Dora(Parameters& parameters, const Target& target, const LoraSpec& spec)
      : Lora(parameters, target, spec),
        magnitude_(declare_vector(parameters, ".lora_magnitude_vector", target.part.rows)) {}

  [[nodiscard]] Tensor postprocess(const Tensor& y, const Tensor& x, const ops::LinearWeights& base,
                                   const ForwardContext& ctx) const override {
    const Tensor gain = (ops::leaf(*magnitude_) / row_norms(base) - 1).to(y.dtype());
    if (!dropout(ctx).active())
      return y.addcmul(base.bias.value.defined() ? y - ops::leaf(base.bias).to(y.dtype()) : y,
                       gain);
    // As in PEFT, the gain acts on the input after dropout.
    ops::LinearWeights both = base;
    both.bias = {};
    both.adapters = {{0, *pairs_[0].down, *pairs_[0].up, spec_.scale}};
    return y.addcmul(ops::linear(ops::dropout(x, dropout(ctx)), both), gain);
  }

  void add_merge_fns(MergeFns& merges) const override {
    merges[target_.part.name + ".weight"] = [this](int64_t first, const Tensor& rows) {
      merge_into(first, rows);
      rows.mul_(
          (magnitude_->value.narrow(0, first, rows.size(0)) / rows.norm(2, 1).clamp_min(kMinNorm))
              .unsqueeze(1));
    };
  }

 private:
  static constexpr double kMinNorm = 1e-12;

  /// |W + sBA|² = |W|² + <2 W A' + sB A A', sB>, so the merged matrix is never materialized.
  [[nodiscard]] Tensor row_norms(const ops::LinearWeights& base) const {
    const ops::NoGrad no_grad;
    const Tensor& down = pairs_[0].down->value;
    if (!base_squares_.defined() || base_squares_dtype_ != down.scalar_type()) {
      base_squares_dtype_ = down.scalar_type();
      base_squares_ = base.dense_weight(base_squares_dtype_).to(at::kFloat).square().sum(1);
    }
    const Tensor up = pairs_[0].up->value.to(at::kFloat) * spec_.scale;
    const Tensor base_times_a = ops::empty({down.size(0), up.size(0)}, up.options());
    const Tensor gram = ops::empty({down.size(0), down.size(0)}, up.options());
    base.multiply_into(base_times_a, down, true);
    ops::gemm_into(gram, down, down.t());
    return (base_squares_ + (ops::gemm(up, gram).add_(base_times_a.t(), 2) * up).sum(1))
        .clamp_min_(kMinNorm * kMinNorm)
        .sqrt_();
  }

  const ops::Weight* magnitude_;
  // Squared norms of the frozen base's rows, cached per dtype.
  mutable Tensor base_squares_;
  mutable at::ScalarType base_squares_dtype_ = at::kFloat;
};

/// VeRA (Kopiczko et al., 2024): y += b * ((dropout(x) A') * d) B', where only b and d train.
class Vera final : public Adapter {
 public:
  Vera(Parameters& parameters, const Target& target, const LoraSpec& spec)
      : Adapter(target, spec),
        lambda_b_(declare_vector(parameters, ".vera_lambda_b", target.part.rows)),
        lambda_d_(declare_vector(parameters, ".vera_lambda_d", spec.rank)) {}

  [[nodiscard]] Tensor postprocess(const Tensor& y, const Tensor& x,
                                   const ops::LinearWeights& /*base*/,
                                   const ForwardContext& ctx) const override {
    const Tensor low_rank = ops::linear(ops::dropout(x, dropout(ctx)), {{down()}}) *
                            ops::leaf(*lambda_d_).to(y.dtype());
    return y.addcmul(ops::linear(low_rank, {{spec_.vera_b->value.narrow(0, 0, y.size(1))}}),
                     ops::leaf(*lambda_b_).to(y.dtype()));
  }

  void add_merge_fns(MergeFns& merges) const override {
    merges[target_.part.name + ".weight"] = [this](int64_t first, const Tensor& rows) {
      const Tensor up = spec_.vera_b->value.narrow(0, first, rows.size(0)) * lambda_d_->value;
      rows.addcmul_(up.mm(down()), lambda_b_->value.narrow(0, first, rows.size(0)).unsqueeze(1));
    };
  }

 private:
  [[nodiscard]] Tensor down() const {
    return spec_.vera_a->value.narrow(1, 0, target_.in_features);
  }

  const ops::Weight* lambda_b_;
  const ops::Weight* lambda_d_;
};

/// LoKr (Yeh et al., 2024): adds a Kronecker product, applied one factor at a time.
class LoKr final : public Adapter {
 public:
  LoKr(Parameters& parameters, const Target& target, const LoraSpec& spec) : Adapter(target, spec) {
    const std::array rows = factorize(target.part.rows);
    const std::array columns = factorize(target.in_features);
    for (size_t i = 0; i < factors_.size(); ++i) {
      const auto declare = [&](const char* suffix, int64_t out, int64_t in) {
        factors_.at(i).push_back(parameters.adapters.add(
            {{formatted("{}.lokr_w{}{}", peft_name(target.module), i + 1, suffix), out}}, in));
      };
      if ((i == 1 || spec.decompose_both) && 2 * spec.rank < std::max(rows.at(i), columns.at(i))) {
        declare("_b", spec.rank, columns.at(i));
        declare("_a", rows.at(i), spec.rank);
      } else {
        declare("", rows.at(i), columns.at(i));
      }
    }
  }

  [[nodiscard]] Tensor postprocess(const Tensor& y, const Tensor& x,
                                   const ops::LinearWeights& /*base*/,
                                   const ForwardContext& /*ctx*/) const override {
    // Each factor multiplies the last dimension, and then the last two dimensions are swapped.
    Tensor z = x.unflatten(1, factorize(target_.in_features));
    for (const size_t side : {1, 0}) {
      Tensor rows = z.flatten(0, 1);
      for (const ops::Weight* factor : factors_.at(side)) rows = ops::linear(rows, {*factor});
      z = rows.unflatten(0, {z.size(0), z.size(1)}).mT();
    }
    return y.add(z.flatten(1), spec_.scale);
  }

  void add_merge_fns(MergeFns& merges) const override {
    const auto multiplied = [](const Factor& side) {
      return side.size() == 1 ? side[0]->value : side[1]->value.mm(side[0]->value);
    };
    merges[target_.part.name + ".weight"] = [left = multiplied(factors_[0]),
                                             right = multiplied(factors_[1]), scale = spec_.scale](
                                                int64_t first, const Tensor& rows) {
      const int64_t height = right.size(0);
      const Tensor blocks = at::kron(
          left.slice(0, first / height, (first + rows.size(0) + height - 1) / height), right);
      rows.add_(blocks.narrow(0, first % height, rows.size(0)), scale);
    };
  }

 private:
  /// One matrix, or its low-rank pair in the order of application.
  using Factor = std::vector<const ops::Weight*>;

  /// Factorizes `size`: by decompose_factor if that divides it, or else as evenly as that bound
  /// allows.
  [[nodiscard]] std::array<int64_t, 2> factorize(int64_t size) const {
    if (spec_.decompose_factor > 0 && size % spec_.decompose_factor == 0)
      return {spec_.decompose_factor, size / spec_.decompose_factor};
    int64_t best = 1;
    for (int64_t side = 2;
         side * side <= size && (spec_.decompose_factor < 0 || side <= spec_.decompose_factor);
         ++side) {
      if (size % side == 0) best = side;
    }
    return {best, size / best};
  }

  std::array<Factor, 2> factors_;
};

}  // namespace

std::string lora_weight_name(const std::string& module, char factor) {
  return formatted("{}.lora_{}.weight", peft_name(module), factor);
}

std::string lora_init_name(const std::string& module, char factor) {
  return formatted("{}.start_{}", peft_name(module), factor);
}

Adapter::Adapter(Target target, const LoraSpec& spec)
    : target_(std::move(target)),
      spec_(spec),
      dropout_site_(Hash().add(peft_name(target_.module)).value32()) {}

std::unique_ptr<Adapter> Adapter::make(Parameters& parameters, const Target& target,
                                       const LoraSpec& spec) {
  switch (spec.kind) {
    case LoraSpec::kDora: return std::make_unique<Dora>(parameters, target, spec);
    case LoraSpec::kLoKr: return std::make_unique<LoKr>(parameters, target, spec);
    case LoraSpec::kVera: return std::make_unique<Vera>(parameters, target, spec);
    default: return std::make_unique<Lora>(parameters, target, spec);
  }
}

ops::Dropout Adapter::dropout(const ForwardContext& ctx) const {
  ops::Dropout local = ctx.dropout(spec_.dropout, dropout_site_);
  local.offset = target_.first_input;
  return local;
}

const ops::Weight* Adapter::declare_vector(Parameters& parameters, const char* name,
                                           int64_t size) const {
  return parameters.adapter_vectors.add({{peft_name(target_.module) + name, size}});
}

}  // namespace burnish::nn
