#include "burnish/nn/linear.h"

#include <ATen/ops/cat.h>

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/gemm.h"

namespace burnish::nn {
namespace {

std::vector<Part> modules_of(const LinearSpec& spec, const std::vector<int64_t>& widths) {
  if (spec.names.size() == 1)
    return {{spec.names[0], std::reduce(widths.begin(), widths.end()), widths}};
  expect(spec.names.size() == widths.size(), "Linear: {} names for {} projections",
         spec.names.size(), widths.size());
  std::vector<Part> modules;
  for (size_t i = 0; i < widths.size(); ++i) {
    if (modules.empty() || modules.back().name != spec.names[i]) modules.push_back({spec.names[i]});
    modules.back().rows += widths[i];
    modules.back().blocks.push_back(widths[i]);
  }
  return modules;
}

std::vector<Part> with_suffix(std::vector<Part> parts, const char* suffix) {
  for (Part& part : parts) part.name += suffix;
  return parts;
}

Cut only(Cut wanted, Cut cut) { return cut == wanted ? cut : Cut::kNone; }

}  // namespace

std::string adapter_name(const std::string& module, char half) {
  return formatted("base_model.model.{}.lora_{}.weight", module, half);
}

Linear::Linear(Parameters& parameters, const LinearSpec& spec, int64_t in,
               const std::vector<int64_t>& widths, Cut cut)
    : modules_(modules_of(spec, widths)),
      in_(in),
      transposed_(spec.transposed),
      cut_(cut),
      first_input_(cut == Cut::kColumns ? parameters.mesh().tensor.range_of(in).first : 0),
      weight_(parameters.matrices.add(with_suffix(modules_, ".weight"), in, spec.transposed, cut)),
      holding_(parameters.matrices.holding()) {
  if (!spec.bias) return;
  bias_ = parameters.vectors.add(with_suffix(modules_, ".bias"), 0, false, only(Cut::kRows, cut));
  // One rank's share of the sum has the bias.
  if (first_input_ > 0) bias_ = nullptr;
}

ops::LinearWeights Linear::weights(const Pass& pass) const {
  ops::LinearWeights weights{*weight_, bias_ != nullptr ? *bias_ : ops::Weight{}, {}, pass.fp8};
  for (const Adapter& adapter : adapters_) {
    weights.adapters.push_back({adapter.offset, *adapter.down, *adapter.up, adapter.spec.scale,
                                pass.dropout(adapter.spec.dropout, adapter.site)});
    weights.adapters.back().dropout.first = first_input_;
  }
  return weights;
}

Tensor Linear::forward(const Tensor& x, const Pass& pass, bool value_wanted) const {
  if (pass.watch != nullptr) (*pass.watch)(*this, x);
  return ops::linear(x, weights(pass), value_wanted);
}

Tensor Linear::forward_in_fp32(const Tensor& x, const Pass& pass) const {
  return ops::linear_in_fp32(x, weights(pass));
}

Tensor Linear::merged() const {
  Tensor matrix = adapters_.empty() ? weight_->value : weight_->value.clone();
  for (const Adapter& adapter : adapters_) {
    ops::gemm_into(matrix.narrow(0, adapter.offset, adapter.up->value.size(0)), adapter.up->value,
                   adapter.down->value, {.alpha = adapter.spec.scale, .accumulate = true});
  }
  return matrix;
}

Folds Linear::folds() const {
  Folds all;
  for (const Adapter& adapter : adapters_) {
    all[adapter.module + ".weight"] = [this, &adapter](int64_t first, const Tensor& rows) {
      const Tensor& down = adapter.down->value;
      const Tensor& up = adapter.up->value;
      rows.add_((transposed_ ? down.t() : up).narrow(0, first, rows.size(0)).mm(transposed_ ? up.t() : down), adapter.spec.scale);
    };
  }
  return all;
}

Linear::Factors Linear::factors(const Tensor& x, const Pass& pass) const {
  const auto wide = [](const ops::Weight& weight) {
    return ops::leaf({weight.value.to(at::kFloat, false, true), weight.grad, weight.dither});
  };
  Factors both{x, wide(*weight_)};
  for (const ops::LowRank& adapter : weights(pass).adapters) {
    both = {at::cat({both.input, ops::linear(ops::dropout(x, adapter.dropout), {adapter.down})}, 1),
            at::cat({both.matrix, wide(adapter.up) * adapter.scale}, 1)};
  }
  return both;
}

std::vector<LoraTarget> Linear::targets() const {
  if (!owner_.empty()) return {{owner_ + ".weight", true}};
  std::vector<LoraTarget> all;
  all.reserve(modules_.size());
  for (const Part& part : modules_) all.push_back({part.name});
  return all;
}

void Linear::adapt(Parameters& parameters, const LoraSpecs& specs) {
  const comm::Group by_rows = cut_ == Cut::kRows ? parameters.mesh().tensor : comm::Group();
  FlatGroup& adapters = parameters.adapters;
  adapters.declare_as(holding_);
  int64_t offset = 0;
  for (const Part& part : modules_) {
    const std::string& module = owner_.empty() ? part.name : owner_;
    if (const auto found = specs.find(owner_.empty() ? module : module + ".weight");
        found != specs.end()) {
      const LoraSpec& spec = found->second;
      const auto* down = adapters.add({{adapter_name(module, 'A'), spec.rank}}, in_, false,
                                      only(Cut::kColumns, cut_));
      const auto* up = adapters.add({{adapter_name(module, 'B'), part.rows, part.blocks}},
                                    spec.rank, false, only(Cut::kRows, cut_));
      adapters_.push_back(
          {offset, down, up, spec, Hash().add("base_model.model." + module).value32(), part.name});
    }
    for (const comm::Range& rows : part.rows_on(by_rows)) offset += rows.size;
  }
}

}  // namespace burnish::nn
