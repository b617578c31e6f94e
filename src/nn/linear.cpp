#include "burnish/nn/linear.h"

#include <ATen/ops/cat.h>

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/ops/autograd.h"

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

}  // namespace

Linear::Linear(Parameters& parameters, const LinearSpec& spec, int64_t in,
               const std::vector<int64_t>& widths, Cut cut)
    : modules_(modules_of(spec, widths)),
      in_(in),
      cut_(parameters.is_side() ? Cut::kNone : cut),
      first_input_(cut_ == Cut::kColumns ? parameters.mesh().tensor.range_of(in).first : 0),
      is_module_(spec.kernel.empty() && !spec.is_bare),
      holding_(parameters.matrices.holding()) {
  std::vector<Part> parts = with_suffix(modules_, spec.is_bare ? "" : ".weight");
  if (!spec.kernel.empty()) {
    std::vector<int64_t>& shape = parts[0].traits.file_shape = spec.kernel;
    shape.insert(shape.begin(), parts[0].rows);
  }
  if (parameters.format && !spec.stays_in_floats && !parameters.matrices.declares_fixed()) {
    coded_ = parameters.add_coded(parts, in, spec.transposed);
  } else {
    weight_ = parameters.matrices.add(parts, in, spec.transposed, cut_);
  }
  if (!spec.bias) return;
  bias_ = parameters.vectors.add(with_suffix(modules_, ".bias"), 0, false, only(Cut::kRows, cut_));
  // One rank's share of the sum has the bias.
  if (first_input_ > 0) bias_ = nullptr;
}

ops::LinearWeights Linear::weights(const Pass& pass) const {
  ops::LinearWeights weights{.weight = weight_ != nullptr ? *weight_ : ops::Weight{},
                             .bias = bias_ != nullptr ? *bias_ : ops::Weight{},
                             .fp8 = pass.fp8,
                             .coded = coded_ != nullptr ? coded_->values : std::nullopt,
                             .rounding = pass.rounding};
  for (const auto& adapter : adapters_) adapter->add_factors(weights.adapters, pass);
  return weights;
}

Tensor Linear::forward(const Tensor& x, const Pass& pass, bool value_wanted) const {
  if (pass.watch != nullptr) (*pass.watch)(*this, x);
  const ops::LinearWeights all = weights(pass);
  // A config's targets are all of one kind.
  if (adapters_.empty() || adapters_[0]->spec().is_low_rank())
    return ops::linear(x, all, value_wanted);
  std::vector<int64_t> widths;
  int64_t done = 0;
  for (const auto& adapter : adapters_) {
    const comm::Range own = adapter->place().outputs;
    widths.insert(widths.end(), {own.first - std::exchange(done, own.end()), own.size});
  }
  widths.push_back(all.outputs() - done);
  const Tensor y = ops::linear(x, all);
  const auto finished = [&](const Adapter& adapter, const Tensor& part) {
    const comm::Range own = adapter.place().outputs;
    return adapter.finish(part, x, all.for_outputs(own.first, own.size), pass);
  };
  if (widths[1] == y.size(1)) return finished(*adapters_[0], y);
  Tensors parts = y.split_with_sizes(widths, 1);
  for (size_t i = 0; i < adapters_.size(); ++i)
    parts[2 * i + 1] = finished(*adapters_[i], parts[2 * i + 1]);
  return at::cat(parts, 1);
}

Tensor Linear::forward_in_fp32(const Tensor& x, const Pass& pass) const {
  return ops::linear_in_fp32(x, weights(pass));
}

Folds Linear::folds() const {
  Folds all;
  for (const auto& adapter : adapters_) adapter->add_folds(all);
  return all;
}

Linear::Factors Linear::factors(const Tensor& x, const Pass& pass) const {
  const auto wide = [](const ops::Weight& weight) {
    return ops::leaf({weight.value.to(at::kFloat, false, true), weight.grad, weight.dither});
  };
  const ops::LinearWeights all = weights(pass);
  Factors both{x, wide(all.coded ? ops::Weight{all.matrix(x.scalar_type())} : all.weight)};
  for (const ops::LowRank& adapter : all.adapters) {
    both = {at::cat({both.input, ops::linear(ops::dropout(x, adapter.dropout), {adapter.down})}, 1),
            at::cat({both.matrix, wide(adapter.up) * adapter.scale}, 1)};
  }
  return both;
}

std::vector<LoraTarget> Linear::targets() const {
  if (!owner_.empty()) return {{owner_ + ".weight", true}};
  if (!is_module_) return {};
  std::vector<LoraTarget> all;
  all.reserve(modules_.size());
  for (const Part& part : modules_)
    all.push_back({part.name, false, in_, part.rows, needs_low_rank_});
  return all;
}

void Linear::adapt(Parameters& parameters, const LoraSpecs& specs) {
  const comm::Group by_rows = cut_ == Cut::kRows ? parameters.mesh().tensor : comm::Group();
  for (FlatGroup* group : {&parameters.adapters, &parameters.adapter_vectors})
    group->declare_as(holding_);
  comm::Range outputs;
  for (const Part& part : modules_) {
    outputs = {outputs.end(), 0};
    for (const comm::Range& rows : part.rows_on(by_rows)) outputs.size += rows.size;
    const std::string& module = owner_.empty() ? part.name : owner_;
    const auto found = specs.find(owner_.empty() ? module : module + ".weight");
    if (found == specs.end()) continue;
    const LoraSpec& spec = found->second;
    adapters_.push_back(
        Adapter::make(parameters, {module, part, in_, cut_, outputs, first_input_}, spec));
    if (spec.kind != LoraSpec::kLora) parameters.adapter_extras.kept += 2 * part.rows + in_;
    if (spec.kind == LoraSpec::kDora && spec.dropout > 0)
      parameters.adapter_extras.repeated += part.rows * in_;
  }
}

}  // namespace burnish::nn
