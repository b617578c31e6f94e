#include "burnish/nn/experts.h"

#include "burnish/core/error.h"
#include "burnish/nn/dispatch.h"
#include "burnish/ops/autograd.h"

namespace burnish::nn {

Experts::Experts(Parameters& parameters, const ExpertsSpec& spec, int64_t width, int64_t layer,
                 const Experts* for_text)
    : spec_(spec),
      for_pictures_(for_text != nullptr),
      holding_(parameters.experts.holding()),
      router_(parameters, spec.router, width, spec.count, layer,
              for_pictures_ ? &for_text->router_ : nullptr),
      stacks_{declare(parameters, 0, width, 2 * spec.width),
              declare(parameters, 1, spec.width, width)} {}

std::span<const std::string> Experts::matrices_of(size_t which) const {
  return which == 0 ? std::span(spec_.matrices).first(2) : std::span(spec_.matrices).last(1);
}

std::string Experts::name_of(int64_t expert, const std::string& matrix) const {
  return formatted("{}.{}.{}.weight", spec_.name, spec_.first_number + expert, matrix);
}

Experts::Stack Experts::declare(Parameters& parameters, size_t which, int64_t in,
                                int64_t out) const {
  const std::string name = spec_.name + kStackNames.at(which);
  const int64_t count = spec_.count;
  std::vector<Part> parts;
  if (spec_.stacked)
    parts.push_back({name, count * in, {}, {.file_shape = {count, in, out}, .stacked = count}});
  const std::span matrices = matrices_of(which);
  for (int64_t expert = 0; !spec_.stacked && expert < count; ++expert) {
    for (const std::string& matrix : matrices)
      parts.push_back({name_of(expert, matrix), out / std::ssize(matrices)});
  }
  Stack stack{in, out};
  if (parameters.format) {
    stack.coded = parameters.add_coded(parts, spec_.stacked ? out : in, false, true);
  } else {
    stack.weight = parameters.experts.add(parts, spec_.stacked ? out : in, false, Cut::kExperts);
  }
  if (spec_.bias)
    stack.bias =
        parameters.vectors.add({{name + "_bias", count * out, {}, {.file_shape = {count, out}}}});
  return stack;
}

std::vector<LoraTarget> Experts::targets() const {
  return {{spec_.module + kStackNames[0], true}, {spec_.module + kStackNames[1], true}};
}

void Experts::adapt(Parameters& parameters, const LoraSpecs& specs) {
  parameters.adapters.declare_as(holding_);
  const std::vector<LoraTarget> names = targets();
  for (size_t which = 0; which < stacks_.size(); ++which) {
    const auto found = specs.find(names[which].name);
    if (found == specs.end()) continue;
    Stack& stack = stacks_.at(which);
    stack.lora = found->second;
    // PEFT wraps the module once for each of its parameters, so the first ends up inside.
    const std::string module =
        spec_.module + (which == 0 && specs.contains(names[1].name) ? ".base_layer" : "");
    const int64_t ranks = spec_.count * stack.lora.rank;
    const bool turned = spec_.adapters_transposed;
    stack.first_half =
        parameters.adapters.add({{adapter_name(module, 'A'), ranks, {}, {.stacked = spec_.count}}},
                                turned ? stack.out : stack.in);
    stack.second_half =
        parameters.adapters.add({{adapter_name(module, 'B'),
                                  turned ? stack.in : stack.out,
                                  {},
                                  {.stacked = spec_.count, .pace = Traits::kQuick}}},
                                ranks);
  }
}

ops::StackedLinear Experts::own_part(const Stack& stack, const comm::Range& own) const {
  ops::StackedLinear part{.weight = stack.weight != nullptr ? *stack.weight : ops::Weight{},
                          .scale = stack.lora.scale,
                          .coded = stack.coded != nullptr ? stack.coded->values : std::nullopt};
  if (stack.first_half == nullptr) return part;
  const auto wide = [](const ops::Weight& half) {
    return c10::GradMode::is_enabled()
               ? ops::leaf({half.value.to(at::kFloat), half.grad, half.dither})
               : half.value;
  };
  // A is [experts, rank, columns], and B is [rows, rank, experts].
  const Tensor a =
      wide(*stack.first_half).unflatten(0, {spec_.count, -1}).narrow(0, own.first, own.size);
  const Tensor b = wide(*stack.second_half)
                       .unflatten(1, {-1, spec_.count})
                       .permute({2, 0, 1})
                       .narrow(0, own.first, own.size);
  part.down = spec_.adapters_transposed ? b.mT() : a;
  part.up = spec_.adapters_transposed ? a.mT() : b;
  return part;
}

Folds Experts::folds() const {
  const ops::NoGrad no_grad;
  Folds all;
  for (size_t which = 0; which < stacks_.size(); ++which) {
    const Stack& stack = stacks_.at(which);
    if (stack.first_half == nullptr) continue;
    const ops::StackedLinear part = own_part(stack, {0, spec_.count});
    if (spec_.stacked) {
      all[spec_.name + kStackNames.at(which)] = [part, in = stack.in](int64_t first,
                                                                      const Tensor& rows) {
        const comm::Range wanted{first, rows.size(0)};
        for (int64_t expert = first / in; expert * in < wanted.end(); ++expert) {
          const comm::Range own = wanted.within({expert * in, in});
          rows.narrow(0, own.first - first, own.size)
              .add_(
                  part.down[expert].t().narrow(0, own.first % in, own.size).mm(part.up[expert].t()),
                  part.scale);
        }
      };
      continue;
    }
    const std::span matrices = matrices_of(which);
    for (int64_t i = 0; i < spec_.count * std::ssize(matrices); ++i) {
      const int64_t expert = i / std::ssize(matrices);
      const int64_t matrix = i % std::ssize(matrices);
      all[name_of(expert, matrices[matrix])] = [part, expert, offset = matrix * spec_.width](
                                                   int64_t first, const Tensor& rows) {
        rows.add_(part.up[expert].narrow(0, offset + first, rows.size(0)).mm(part.down[expert]),
                  part.scale);
      };
    }
  }
  return all;
}

Tensor Experts::apply(const Tensor& x, const Routing& routing, const Pass& pass,
                      bool value_wanted) const {
  const comm::Range own = own_experts(spec_.count, pass.experts, pass.tensor);
  ops::ExpertWeights weights{
      own.first,  own.size,      own_part(stacks_[0], own), own_part(stacks_[1], own),
      spec_.gate, spec_.stacked, spec_.interleaved,         pass.fp8};
  if (const Stack& first = stacks_[0]; first.bias != nullptr) {
    const auto cut = [&](const Tensor& all) {
      return all.defined() ? all.narrow(0, own.first * first.out, own.size * first.out) : all;
    };
    weights.in.bias = {cut(first.bias->value), cut(first.bias->grad)};
  }
  if (!spec_.weighs_input)
    return ops::experts(x, routing.chosen, routing.weights, weights, value_wanted);
  const Tensor inputs = (x.unsqueeze(1) * routing.weights.unsqueeze(2)).to(x.dtype()).flatten(0, 1);
  const Tensor chosen = routing.chosen.reshape({inputs.size(0), 1});
  const Tensor each =
      ops::experts(inputs, chosen, routing.weights.new_ones(chosen.sizes()), weights, value_wanted);
  return spec_.router.top_k == 1 ? each : each.unflatten(0, routing.chosen.sizes()).sum(1);
}

Routing Experts::route(const Tensor& x, const Pass& pass) const {
  if (!pass.pictured.defined()) return router_.route(x, pass);
  const Tensor others = pass.pictured.ne(for_pictures_);
  Pass own = pass;
  if (own.repeats.defined()) own.repeats = own.repeats.masked_fill(others, 0);
  const auto [chosen, weights] = router_.route(x, own);
  return {chosen.masked_fill(others.unsqueeze(1), -1), weights};
}

Tensor Experts::forward(const Tensor& x, const Pass& pass, const std::function<Tensor()>& shared,
                        bool value_wanted) const {
  const Routing routing = route(x, pass);
  std::optional<Dispatch> dispatch;
  if (!pass.experts.alone()) dispatch.emplace(x, routing, spec_.count, pass);
  Tensor others = shared();
  if (stacks_[1].bias != nullptr && pass.tensor.rank() == 0) {
    const Tensor shares = routing.weights.new_zeros({x.size(0), spec_.count})
                              .scatter(1, routing.chosen, routing.weights);
    const Tensor bias =
        shares.mm(ops::leaf(*stacks_[1].bias).view({spec_.count, -1})).to(x.dtype());
    others = others.defined() ? others + bias : bias;
  }
  auto [rows, routes] = dispatch ? dispatch->arrivals() : std::pair(x, routing);
  if (!dispatch && pass.unread.defined())
    routes.chosen = routes.chosen.masked_fill(pass.unread, -1);
  Tensor out = apply(rows, routes, pass, value_wanted);
  if (dispatch) out = dispatch->bring_back(out);
  return others.defined() ? out + others : out;
}

}  // namespace burnish::nn
