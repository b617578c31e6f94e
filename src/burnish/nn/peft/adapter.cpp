#include "burnish/nn/peft/adapter.h"

#include <ATen/ops/kron.h>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {
namespace {

/// y += scale * dropout(x) A' B'
class Lora : public Adapter {
 public:
  Lora(Parameters& parameters, const Target& place, const LoraSpec& spec) : Adapter(place, spec) {
    const auto declare = [&](const auto& name, bool is_fixed) {
      const ParamTraits down{.is_frozen = is_fixed};
      const ParamTraits up{.is_frozen = is_fixed, .lr_group = ParamTraits::kLoraB};
      FlatBuffer& group = parameters.adapters;
      pairs_.push_back(
          {group.add({{name(place.module, 'A'), spec.rank, {}, down}}, place.in_features, false,
                     sharding_if(Sharding::kRowParallel, place.sharding)),
           group.add({{name(place.module, 'B'), place.part.rows, place.part.blocks, up}}, spec.rank,
                     false, sharding_if(Sharding::kColumnParallel, place.sharding))});
    };
    declare(lora_weight_name, false);
    if (spec.subtracts_init) declare(lora_init_name, true);
    if (spec.lora_bias) bias_ = declare_vector(parameters, ".lora_B.bias", place.part.rows);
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
                                   const ForwardContext& /*pass*/) const override {
    return y.add(ops::leaf(*bias_), spec_.scale).to(y.dtype());
  }

  void add_merge_fns(MergeFns& folds) const override {
    folds[target_.part.name + ".weight"] = std::bind_front(&Lora::fold, this);
    if (bias_ == nullptr) return;
    folds[target_.part.name + ".bias"] = [this](int64_t /*first*/, const Tensor& row) {
      row.add_(bias_->value, spec_.scale);
    };
  }

 protected:
  struct Pair {
    const ops::Weight* down;
    const ops::Weight* up;
  };

  void fold(int64_t first, const Tensor& rows) const {
    // By the product that quantisation-aware training uses, so that both round the same bits.
    const Tensor dense = rows.contiguous();
    for (const auto& [down, up] : pairs_)
      ops::gemm_into(dense, up->value.narrow(0, first, rows.size(0)), down->value,
                     {.alpha = spec_.scale, .accumulate = true});
    if (!dense.is_same(rows)) rows.copy_(dense);
  }

  std::vector<Pair> pairs_;
  const ops::Weight* bias_ = nullptr;
};

/// Liu et al., 2024: each row of LoRA's matrix is scaled to a length that is learnt.
class Dora final : public Lora {
 public:
  Dora(Parameters& parameters, const Target& place, const LoraSpec& spec)
      : Lora(parameters, place, spec),
        lengths_(declare_vector(parameters, ".lora_magnitude_vector", place.part.rows)) {}

  [[nodiscard]] Tensor postprocess(const Tensor& y, const Tensor& x, const ops::LinearWeights& base,
                                   const ForwardContext& ctx) const override {
    const Tensor gain = (ops::leaf(*lengths_) / row_lengths(base) - 1).to(y.dtype());
    if (!dropout(ctx).active())
      return y.addcmul(base.bias.value.defined() ? y - ops::leaf(base.bias).to(y.dtype()) : y,
                       gain);
    // As in PEFT, the gain acts on the input after dropout.
    ops::LinearWeights both = base;
    both.bias = {};
    both.adapters = {{0, *pairs_[0].down, *pairs_[0].up, spec_.scale}};
    return y.addcmul(ops::linear(ops::dropout(x, dropout(ctx)), both), gain);
  }

  void add_merge_fns(MergeFns& folds) const override {
    folds[target_.part.name + ".weight"] = [this](int64_t first, const Tensor& rows) {
      fold(first, rows);
      rows.mul_(
          (lengths_->value.narrow(0, first, rows.size(0)) / rows.norm(2, 1).clamp_min(kShortest))
              .unsqueeze(1));
    };
  }

 private:
  static constexpr double kShortest = 1e-12;

  /// |W + sBA|² = |W|² + <2 W A' + sB A A', sB>, so that matrix is never made.
  [[nodiscard]] Tensor row_lengths(const ops::LinearWeights& base) const {
    const ops::NoGrad no_grad;
    const Tensor& down = pairs_[0].down->value;
    if (!squares_.defined() || squares_type_ != down.scalar_type()) {
      squares_type_ = down.scalar_type();
      squares_ = base.dense_weight(squares_type_).to(at::kFloat).square().sum(1);
    }
    const Tensor up = pairs_[0].up->value.to(at::kFloat) * spec_.scale;
    const Tensor across = ops::empty({down.size(0), up.size(0)}, up.options());
    const Tensor gram = ops::empty({down.size(0), down.size(0)}, up.options());
    base.multiply_into(across, down, true);
    ops::gemm_into(gram, down, down.t());
    return (squares_ + (ops::gemm(up, gram).add_(across.t(), 2) * up).sum(1))
        .clamp_min_(kShortest * kShortest)
        .sqrt_();
  }

  const ops::Weight* lengths_;
  // Of the base's rows, which are frozen.
  mutable Tensor squares_;
  mutable at::ScalarType squares_type_ = at::kFloat;
};

/// Kopiczko et al., 2024: y += b * ((dropout(x) A') * d) B', where only b and d are learnt.
class Vera final : public Adapter {
 public:
  Vera(Parameters& parameters, const Target& place, const LoraSpec& spec)
      : Adapter(place, spec),
        outer_(declare_vector(parameters, ".vera_lambda_b", place.part.rows)),
        inner_(declare_vector(parameters, ".vera_lambda_d", spec.rank)) {}

  [[nodiscard]] Tensor postprocess(const Tensor& y, const Tensor& x,
                                   const ops::LinearWeights& /*base*/,
                                   const ForwardContext& ctx) const override {
    const Tensor narrow =
        ops::linear(ops::dropout(x, dropout(ctx)), {{down()}}) * ops::leaf(*inner_).to(y.dtype());
    return y.addcmul(ops::linear(narrow, {{spec_.vera_b->value.narrow(0, 0, y.size(1))}}),
                     ops::leaf(*outer_).to(y.dtype()));
  }

  void add_merge_fns(MergeFns& folds) const override {
    folds[target_.part.name + ".weight"] = [this](int64_t first, const Tensor& rows) {
      const Tensor up = spec_.vera_b->value.narrow(0, first, rows.size(0)) * inner_->value;
      rows.addcmul_(up.mm(down()), outer_->value.narrow(0, first, rows.size(0)).unsqueeze(1));
    };
  }

 private:
  [[nodiscard]] Tensor down() const {
    return spec_.vera_a->value.narrow(1, 0, target_.in_features);
  }

  const ops::Weight* outer_;
  const ops::Weight* inner_;
};

/// Yeh et al., 2024: the matrix gains a Kronecker product, whose two sides are applied in turn.
class LoKr final : public Adapter {
 public:
  LoKr(Parameters& parameters, const Target& place, const LoraSpec& spec) : Adapter(place, spec) {
    const std::array rows = sides_of(place.part.rows);
    const std::array columns = sides_of(place.in_features);
    for (size_t i = 0; i < sides_.size(); ++i) {
      const auto declare = [&](const char* ending, int64_t out, int64_t in) {
        sides_.at(i).push_back(parameters.adapters.add(
            {{formatted("{}.lokr_w{}{}", peft_name(place.module), i + 1, ending), out}}, in));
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
                                   const ForwardContext& /*pass*/) const override {
    // Each side works on the last dimension, and then the two change places.
    Tensor z = x.unflatten(1, sides_of(target_.in_features));
    for (const size_t side : {1, 0}) {
      Tensor rows = z.flatten(0, 1);
      for (const ops::Weight* factor : sides_.at(side)) rows = ops::linear(rows, {*factor});
      z = rows.unflatten(0, {z.size(0), z.size(1)}).mT();
    }
    return y.add(z.flatten(1), spec_.scale);
  }

  void add_merge_fns(MergeFns& folds) const override {
    const auto whole = [](const Side& side) {
      return side.size() == 1 ? side[0]->value : side[1]->value.mm(side[0]->value);
    };
    folds[target_.part.name + ".weight"] = [left = whole(sides_[0]), right = whole(sides_[1]),
                                            scale = spec_.scale](int64_t first,
                                                                 const Tensor& rows) {
      const int64_t height = right.size(0);
      const Tensor blocks = at::kron(
          left.slice(0, first / height, (first + rows.size(0) + height - 1) / height), right);
      rows.add_(blocks.narrow(0, first % height, rows.size(0)), scale);
    };
  }

 private:
  using Side = std::vector<const ops::Weight*>;  // its factors, in the order that they are applied

  /// The spec's factor if that divides the size, or else the most even split within it.
  [[nodiscard]] std::array<int64_t, 2> sides_of(int64_t size) const {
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

  std::array<Side, 2> sides_;
};

}  // namespace

std::string lora_weight_name(const std::string& module, char half) {
  return formatted("{}.lora_{}.weight", peft_name(module), half);
}

std::string lora_init_name(const std::string& module, char half) {
  return formatted("{}.start_{}", peft_name(module), half);
}

Adapter::Adapter(Target place, const LoraSpec& spec)
    : target_(std::move(place)),
      spec_(spec),
      dropout_site_(Hash().add(peft_name(target_.module)).value32()) {}

std::unique_ptr<Adapter> Adapter::make(Parameters& parameters, const Target& place,
                                       const LoraSpec& spec) {
  switch (spec.kind) {
    case LoraSpec::kDora: return std::make_unique<Dora>(parameters, place, spec);
    case LoraSpec::kLoKr: return std::make_unique<LoKr>(parameters, place, spec);
    case LoraSpec::kVera: return std::make_unique<Vera>(parameters, place, spec);
    default: return std::make_unique<Lora>(parameters, place, spec);
  }
}

ops::Dropout Adapter::dropout(const ForwardContext& ctx) const {
  ops::Dropout own = ctx.dropout(spec_.dropout, dropout_site_);
  own.offset = target_.first_input;
  return own;
}

const ops::Weight* Adapter::declare_vector(Parameters& parameters, const char* name,
                                           int64_t size) const {
  return parameters.adapter_vectors.add({{peft_name(target_.module) + name, size}});
}

}  // namespace burnish::nn
