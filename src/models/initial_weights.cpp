#include "burnish/models/initial_weights.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cmath>

#include "burnish/core/hash.h"
#include "burnish/core/pool.h"
#include "burnish/kernels/cpu/threads.h"

namespace burnish::models {
namespace {

Tensor in_turn(const Binding& binding) {
  return at::arange(binding.shape[0]).remainder_(binding.traits.choices).to(at::kFloat);
}

}  // namespace

Tensor seeded(const Binding& binding, uint64_t seed, bool gaussian, double spread) {
  const auto generator = at::detail::createCPUGenerator(Hash().add(seed).add(binding.name).value());
  const Tensor values = ops::empty(binding.shape, at::kFloat);
  return gaussian ? values.normal_(0, spread, generator)
                  : values.uniform_(-spread, spread, generator);
}

void initialise(nn::Decoder& model, const Family& family, double spread, uint64_t seed) {
  const nn::DecoderSpec& spec = model.spec();
  const auto draw = [&](const Binding& binding) {
    const bool smaller = std::ranges::any_of(
        family.scaled_by_depth, [&](const auto& ending) { return binding.name.ends_with(ending); });
    const double sums = smaller ? 2.0 * static_cast<double>(spec.layers.size()) : 1;
    Tensor values = seeded(binding, seed, true, spread / std::sqrt(sums));
    if (binding.name == spec.embedding + ".weight" && spec.padding_row >= 0 &&
        spec.padding_row < spec.vocab_size)
      values[spec.padding_row].zero_();
    return values;
  };
  std::vector<Binding> matrices;
  const std::vector<Binding> all = bind_base(model.parameters());
  for (const Binding& binding : all) {
    if (!binding.is_here()) continue;
    const nn::Traits::Start start = binding.traits.start;
    if (binding.shape.size() == 2 || start == nn::Traits::kRandom) {
      matrices.push_back(binding);
    } else if (start == nn::Traits::kInTurn) {
      binding.fill(in_turn(binding));
    } else if (start == nn::Traits::kLogOfUniform) {
      binding.fill(seeded(binding, seed, false, 7.995).add_(8.005).log_());  // from 0.01 to 16
    } else if (start == nn::Traits::kOne ||
               (start == nn::Traits::kUsual && binding.name.ends_with(".weight"))) {
      binding.fill(ops::empty(binding.shape, at::kFloat).fill_(1));
    }
  }
  // A generator works on one thread, so each thread draws a matrix of its own.
  for (std::span rest(matrices); !rest.empty();) {
    Tensors drawn(std::min<size_t>(rest.size(), kernels::cpu::thread_count()));
    kernels::cpu::for_each_task(std::ssize(drawn), [&](int64_t i) { drawn[i] = draw(rest[i]); });
    for (size_t i = 0; i < drawn.size(); ++i) rest[i].fill(drawn[i]);
    rest = rest.subspan(drawn.size());
  }
  publish(all);
  pool::trim();
}

void copy_growing(nn::Decoder& from, nn::Decoder& to, uint64_t seed) {
  constexpr double kNoise = 0.01;  // of the rows' own spread
  const std::vector<Binding> sources = bind_weights(from.parameters().all());
  const std::vector<Binding> targets = bind_weights(to.parameters().all());
  for (size_t i = 0; i < sources.size(); ++i) {
    const Binding& target = targets.at(i);
    Tensor values = sources[i].read();
    if (target.traits.start == nn::Traits::kInTurn) {
      values = at::cat({values, in_turn(target).slice(0, values.size(0)).to(values.device())});
    } else if (const int64_t added = target.shape[0] - values.size(0); added > 0) {
      const Tensor noise = seeded({target.name, {added, values.size(1)}}, seed, true, kNoise);
      values = at::cat({values, values.mean(0) + noise.to(values.device()) * values.std(0)});
    }
    target.fill(values);
  }
  publish(targets);
  pool::trim();
}

}  // namespace burnish::models
