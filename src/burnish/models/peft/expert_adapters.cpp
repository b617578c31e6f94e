#include "burnish/models/peft/expert_adapters.h"

#include <ATen/ops/block_diag.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/nn/moe/experts.h"

namespace burnish::models {
namespace {

std::string expert_module(const nn::MoeSpec& experts, int64_t expert, size_t matrix) {
  return formatted("{}.{}.{}", experts.name, expert, experts.matrices.at(matrix));
}

/// Stacks lora_A or lora_B of `matrices` over all experts. Does nothing if any is missing.
void stack_factor(store::StoredTensors& stored, const nn::MoeSpec& experts,
                  const std::vector<size_t>& matrices, const std::string& module, char which) {
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < experts.num_experts; ++expert) {
    for (const size_t matrix : matrices) {
      names.push_back(nn::lora_weight_name(expert_module(experts, expert, matrix), which));
      const auto found = stored.find(names.back());
      if (found == stored.end() || !found->second.is_floating_point() ||
          found->second.shape.size() != 2 || found->second.shape != stored.at(names[0]).shape)
        return;
    }
  }
  std::vector<store::StoredTensor> factors;
  factors.reserve(names.size());
  for (const std::string& name : names) factors.push_back(stored.extract(name).mapped());
  // A is [experts, rank, in], and B is [out, rank, experts]. The gate and up projections share one
  // pair of twice the rank, with a block-diagonal B.
  const auto decode = [factors, which, each = matrices.size()](int64_t first, int64_t count) {
    Tensors all;
    for (const store::StoredTensor& factor : factors)
      all.push_back(factor.read_rows(0, factor.shape[0]).to(at::kFloat));
    if (which == 'A') return at::cat(all).flatten().narrow(0, first, count);
    Tensors blocks;
    for (size_t start = 0; start < all.size(); start += each)
      blocks.push_back(at::block_diag(at::TensorList(all).slice(start, each)));
    return at::stack(blocks, 2).flatten().narrow(0, first, count);
  };
  const store::Shape& one = factors[0].shape;
  const store::Shape shape =
      which == 'A' ? store::Shape{std::ssize(factors) * one[0], one[1]}
                   : store::Shape{std::ssize(matrices) * one[0], std::ssize(factors) * one[1]};
  stored[nn::lora_weight_name(module, which)] = {factors[0].file, "F32", shape, 0, decode};
}

}  // namespace

bool has_per_expert_adapters(const AdapterNames& names, const nn::DecoderSpec& model) {
  return std::ranges::any_of(model.layers, [&](const nn::LayerSpec& layer) {
    return layer.experts && (names.adapts(expert_module(*layer.experts, 0, 0)) ||
                             names.adapts(expert_module(*layer.experts, 0, 2)));
  });
}

void stack_expert_adapters(store::StoredTensors& stored, const AdapterPlan& plan,
                           const nn::DecoderSpec& model) {
  for (const nn::LayerSpec& layer : model.layers) {
    if (!layer.experts || layer.experts->stacked) continue;
    const nn::MoeSpec& experts = *layer.experts;
    const bool has_down = plan.specs.contains(experts.module + nn::kStackNames[1]);
    for (const char which : {'A', 'B'}) {
      if (plan.specs.contains(experts.module + nn::kStackNames[0]))
        stack_factor(stored, experts, {0, 1}, experts.module + (has_down ? ".base_layer" : ""),
                     which);
      if (has_down) stack_factor(stored, experts, {2}, experts.module, which);
      if (auto router = stored.extract(nn::lora_weight_name(experts.router.linear.names[0], which)))
        stored[nn::lora_weight_name(experts.router.module, which)] = router.mapped();
    }
  }
}

}  // namespace burnish::models
