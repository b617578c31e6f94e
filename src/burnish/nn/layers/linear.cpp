#include "burnish/nn/layers/linear.h"

#include <ATen/ops/cat.h>

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {
namespace {

std::vector<ParamSlice> modules_of(const LinearSpec& spec,
                                   const std::vector<int64_t>& split_sizes) {
  if (spec.names.size() == 1)
    return {{spec.names[0], std::reduce(split_sizes.begin(), split_sizes.end()), split_sizes}};
  expect(spec.names.size() == split_sizes.size(), "Linear: {} names for {} projections",
         spec.names.size(), split_sizes.size());
  std::vector<ParamSlice> modules;
  for (size_t i = 0; i < split_sizes.size(); ++i) {
    if (modules.empty() || modules.back().name != spec.names[i]) modules.push_back({spec.names[i]});
    modules.back().rows += split_sizes[i];
    modules.back().blocks.push_back(split_sizes[i]);
  }
  return modules;
}

std::vector<ParamSlice> with_suffix(std::vector<ParamSlice> parts, const char* suffix) {
  for (ParamSlice& part : parts) part.name += suffix;
  return parts;
}

}  // namespace

Linear::Linear(Parameters& parameters, const LinearSpec& spec, int64_t in_features,
               const std::vector<int64_t>& out_features, Sharding sharding)
    : modules_(modules_of(spec, out_features)),
      in_features_(in_features),
      sharding_(parameters.is_submodel() ? Sharding::kReplicated : sharding),
      first_input_(sharding_ == Sharding::kRowParallel
                       ? parameters.mesh().tensor.shard_range(in_features).first
                       : 0),
      is_module_(spec.conv_kernel.empty() && !spec.is_raw_parameter),
      ownership_(parameters.matrices.ownership()) {
  std::vector<ParamSlice> parts = with_suffix(modules_, spec.is_raw_parameter ? "" : ".weight");
  if (!spec.conv_kernel.empty()) {
    std::vector<int64_t>& shape = parts[0].traits.file_shape = spec.conv_kernel;
    shape.insert(shape.begin(), parts[0].rows);
  }
  if (parameters.quant_format && !spec.skip_quantization &&
      !parameters.matrices.declares_frozen()) {
    quantized_ = parameters.add_quantized(parts, in_features, spec.transposed);
  } else {
    weight_ = parameters.matrices.add(parts, in_features, spec.transposed, sharding_);
  }
  if (!spec.bias) return;
  bias_ = parameters.vectors.add(with_suffix(modules_, ".bias"), 0, false,
                                 sharding_if(Sharding::kColumnParallel, sharding_));
  // In a row-parallel layer, only the first rank adds the bias to its partial sum.
  if (first_input_ > 0) bias_ = nullptr;
}

ops::LinearWeights Linear::weights(const ForwardContext& ctx) const {
  ops::LinearWeights weights{.weight = weight_ != nullptr ? *weight_ : ops::Weight{},
                             .bias = bias_ != nullptr ? *bias_ : ops::Weight{},
                             .fp8 = ctx.fp8,
                             .quantized = quantized_ != nullptr ? quantized_->values : std::nullopt,
                             .fake_quant = ctx.fake_quant};
  for (const auto& adapter : adapters_) adapter->add_factors(weights.adapters, ctx);
  return weights;
}

Tensor Linear::forward(const Tensor& x, const ForwardContext& ctx, bool needs_output) const {
  if (ctx.input_hook != nullptr) (*ctx.input_hook)(*this, x);
  const ops::LinearWeights all = weights(ctx);
  // All adapters of a PEFT config are of one kind.
  if (adapters_.empty() || adapters_[0]->spec().is_low_rank())
    return ops::linear(x, all, needs_output);
  std::vector<int64_t> split_sizes;  // alternately without and with an adapter
  int64_t done = 0;
  for (const auto& adapter : adapters_) {
    const comm::Range local = adapter->target().outputs;
    split_sizes.insert(split_sizes.end(),
                       {local.first - std::exchange(done, local.end()), local.size});
  }
  split_sizes.push_back(all.out_features() - done);
  const Tensor y = ops::linear(x, all);
  const auto postprocessed = [&](const Adapter& adapter, const Tensor& part) {
    const comm::Range local = adapter.target().outputs;
    return adapter.postprocess(part, x, all.slice_outputs(local.first, local.size), ctx);
  };
  if (split_sizes[1] == y.size(1)) return postprocessed(*adapters_[0], y);
  Tensors parts = y.split_with_sizes(split_sizes, 1);
  for (size_t i = 0; i < adapters_.size(); ++i)
    parts[2 * i + 1] = postprocessed(*adapters_[i], parts[2 * i + 1]);
  return at::cat(parts, 1);
}

Tensor Linear::forward_in_fp32(const Tensor& x, const ForwardContext& ctx) const {
  return ops::linear_in_fp32(x, weights(ctx));
}

MergeFns Linear::merge_fns() const {
  MergeFns all;
  for (const auto& adapter : adapters_) adapter->add_merge_fns(all);
  return all;
}

Linear::Factors Linear::factors(const Tensor& x, const ForwardContext& ctx) const {
  const auto upcast = [](const ops::Weight& weight) {
    return ops::leaf({weight.value.to(at::kFloat, false, true), weight.grad, weight.rounding});
  };
  const ops::LinearWeights all = weights(ctx);
  Factors both{x,
               upcast(all.quantized ? ops::Weight{all.dense_weight(x.scalar_type())} : all.weight)};
  for (const ops::LoraWeights& adapter : all.adapters) {
    both = {
        at::cat({both.input, ops::linear(ops::dropout(x, adapter.dropout), {adapter.lora_a})}, 1),
        at::cat({both.matrix, upcast(adapter.lora_b) * adapter.scale}, 1)};
  }
  return both;
}

std::vector<LoraTarget> Linear::lora_targets() const {
  if (!owner_.empty()) return {{owner_ + ".weight", true}};
  if (!is_module_) return {};
  std::vector<LoraTarget> all;
  all.reserve(modules_.size());
  for (const ParamSlice& part : modules_)
    all.push_back({part.name, false, in_features_, part.rows, needs_low_rank_});
  return all;
}

void Linear::add_adapters(Parameters& parameters, const LoraSpecs& specs) {
  const comm::Group row_group =
      sharding_ == Sharding::kColumnParallel ? parameters.mesh().tensor : comm::Group();
  for (FlatBuffer* group : {&parameters.adapters, &parameters.adapter_vectors})
    group->set_ownership(ownership_);
  comm::Range outputs;
  for (const ParamSlice& part : modules_) {
    outputs = {outputs.end(), 0};
    for (const comm::Range& rows : part.local_rows(row_group)) outputs.size += rows.size;
    const std::string& module = owner_.empty() ? part.name : owner_;
    const auto found = specs.find(owner_.empty() ? module : module + ".weight");
    if (found == specs.end()) continue;
    const LoraSpec& spec = found->second;
    adapters_.push_back(Adapter::make(
        parameters, {module, part, in_features_, sharding_, outputs, first_input_}, spec));
    if (spec.kind != LoraSpec::kLora)
      parameters.adapter_extras.kept += 2 * part.rows + in_features_;
    if (spec.kind == LoraSpec::kDora && spec.dropout > 0)
      parameters.adapter_extras.repeated += part.rows * in_features_;
  }
}

}  // namespace burnish::nn
