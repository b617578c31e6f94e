#include "burnish/nn/linear.h"

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/ops/linear.h"

namespace burnish::nn {
namespace {

std::vector<Part> modules_of(const LinearSpec& spec, const std::vector<int64_t>& widths) {
  if (spec.names.size() == 1)
    return {{spec.names[0], std::reduce(widths.begin(), widths.end()), widths}};
  expect(spec.names.size() == widths.size(), "Linear: {} names for {} projections",
         spec.names.size(), widths.size());
  std::vector<Part> modules;
  modules.reserve(widths.size());
  for (size_t i = 0; i < widths.size(); ++i) modules.push_back({spec.names[i], widths[i]});
  return modules;
}

std::vector<Part> with_suffix(std::vector<Part> parts, const char* suffix) {
  for (Part& part : parts) part.name += suffix;
  return parts;
}

Cut only(Cut wanted, Cut cut) { return cut == wanted ? cut : Cut::kNone; }

}  // namespace

Linear::Linear(Parameters& parameters, const LinearSpec& spec, int64_t in,
               const std::vector<int64_t>& widths, Cut cut)
    : modules_(modules_of(spec, widths)),
      in_(in),
      cut_(cut),
      first_input_(cut == Cut::kColumns ? parameters.mesh().tensor.range_of(in).first : 0),
      weight_(parameters.matrices.add(with_suffix(modules_, ".weight"), in, spec.transposed, cut)),
      holding_(parameters.matrices.holding()) {
  if (!spec.bias) return;
  bias_ = parameters.vectors.add(with_suffix(modules_, ".bias"), 0, false, only(Cut::kRows, cut));
  // One rank's share of the sum has the bias.
  if (first_input_ > 0) bias_ = nullptr;
}

Tensor Linear::forward(const Tensor& x, const Pass& pass, bool value_wanted) const {
  ops::LinearWeights weights{*weight_, bias_ != nullptr ? *bias_ : ops::Weight{}, {}, pass.fp8};
  for (const Adapter& adapter : adapters_) {
    weights.adapters.push_back({adapter.offset, *adapter.down, *adapter.up, adapter.spec.scale,
                                pass.dropout(adapter.spec.dropout, adapter.site)});
    weights.adapters.back().dropout.first = first_input_;
  }
  return ops::linear(x, weights, value_wanted);
}

void Linear::add_adapter(Parameters& parameters, const std::string& module, const LoraSpec& spec) {
  const std::string prefix = "base_model.model." + module;
  const comm::Group by_rows = cut_ == Cut::kRows ? parameters.mesh().tensor : comm::Group();
  FlatGroup& adapters = parameters.adapters;
  adapters.declare_as(holding_);
  int64_t offset = 0;
  for (const Part& part : modules_) {
    if (part.name == module) {
      const auto* down = adapters.add({{prefix + ".lora_A.weight", spec.rank}}, in_, false,
                                      only(Cut::kColumns, cut_));
      const auto* up = adapters.add({{prefix + ".lora_B.weight", part.rows, part.blocks}},
                                    spec.rank, false, only(Cut::kRows, cut_));
      adapters_.push_back({offset, down, up, spec, Hash().add(prefix).value32()});
    }
    for (const comm::Range& rows : part.rows_on(by_rows)) offset += rows.size;
  }
}

}  // namespace burnish::nn
