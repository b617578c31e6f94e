#include "burnish/nn/params/parameters.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/pool.h"

namespace burnish::nn {

Parameters& Parameters::add_submodel(StageOwnership holding) {
  Parameters& side = *submodels.emplace_back(std::make_unique<Parameters>(shared_mesh_, true));
  side.set_ownership(holding);
  return side;
}

const comm::Mesh& Parameters::mesh() const {
  static const comm::MeshPtr kAlone = comm::Mesh::single_process();
  return is_submodel_ ? *kAlone : *shared_mesh_;
}

bool Parameters::holds_vectors(const FlatBuffer* group) const {
  return group == &vectors || group == &adapter_vectors ||
         std::ranges::any_of(submodels, [&](const auto& side) { return group == &side->vectors; });
}

std::vector<FlatBuffer*> Parameters::all() {
  std::vector groups{&matrices, &vectors, &adapters, &experts, &adapter_vectors};
  for (const auto& side : submodels) groups.insert(groups.end(), {&side->matrices, &side->vectors});
  return groups;
}

std::vector<const FlatBuffer*> Parameters::all() const {
  std::vector groups{&matrices, &vectors, &adapters, &experts, &adapter_vectors};
  for (const auto& side : submodels) groups.insert(groups.end(), {&side->matrices, &side->vectors});
  return groups;
}

std::vector<FlatBuffer*> Parameters::base_buffers(bool with_frozen) {
  std::vector<FlatBuffer*> groups;
  for (FlatBuffer* group : {&matrices, &vectors, &experts}) {
    const bool is_used = group != &experts || has_experts();
    if (is_used && (with_frozen || !frozen)) groups.push_back(group);
  }
  for (const auto& side : submodels) {
    for (FlatBuffer* group : {&side->matrices, &side->vectors}) {
      if (group->full_size() > 0 && (with_frozen || !side->frozen)) groups.push_back(group);
    }
  }
  return groups;
}

void require_quantized_layout(const comm::ParallelDims& layout) {
  if (layout.tp == 1 && layout.ep == 1) return;
  comm::ParallelDims whole = layout;
  whole.tp = whole.ep = 1;
  layout.reject_layout("A quantised base needs each matrix whole on one rank", whole);
}

const QuantizedWeight* Parameters::add_quantized(std::vector<ParamSlice> parts, int64_t columns,
                                                 bool transposed, bool of_experts) {
  require_quantized_layout(mesh().dims);
  require_sane_size(parts, columns);
  return &quantized.emplace_back(std::move(parts), columns, transposed,
                                 matrices.ownership() != StageOwnership::kOtherStage,
                                 matrices.zero().units(), of_experts);
}

void Parameters::allocate(const std::vector<FlatBuffer*>& groups, at::ScalarType type,
                          at::Device device, bool exact) const {
  for (FlatBuffer* group : groups)
    group->allocate(holds_vectors(group) ? at::kFloat : type, device, exact);
}

void Parameters::allocate_quantized(at::Device device) {
  for (QuantizedWeight& matrix : quantized) {
    int64_t rows = 0;
    for (const ParamSlice& part : matrix.parts) rows += part.rows;
    if (quant_format && matrix.on_this_stage && !matrix.values)
      matrix.values.emplace(rows, matrix.columns, *quant_format, device);
  }
}

void Parameters::finish_gradients() const {
  const bool has_vectors = adapter_vectors.grads().defined();
  if (!mesh().is_single_process()) {
    (has_adapters() ? adapters : vectors).zero().reduce_gradient(0, true);
    if (has_vectors) adapter_vectors.zero().reduce_gradient(0, true);
    for (const auto& side : submodels) {
      for (const FlatBuffer* group : {&side->matrices, &side->vectors})
        group->zero().reduce_gradient(0, true);
    }
    mesh().comm_stream().synchronize();
    for (const FlatBuffer* group : all()) {
      if (group->grads().defined()) group->all_reduce_replicated_gradients();
    }
  }
  if (has_vectors) adapter_vectors.zero_unused_gradients();
  if (adapters.grads().defined()) adapters.zero_unused_gradients();
}

void Parameters::require_trainable() const {
  require(has_adapters() || !quant_format,
          "A quantised model is frozen, so it needs an adapter to train. Set use_peft, or load it "
          "in floats.");
}

GradientScope::GradientScope(Parameters& parameters, at::ScalarType type)
    : buffers_(parameters.trainable()) {
  parameters.require_trainable();
  for (FlatBuffer* group : buffers_)
    group->set_gradients(parameters.holds_vectors(group) ? at::kFloat : type);
}

GradientScope::~GradientScope() {
  for (FlatBuffer* group : buffers_) group->set_gradients(std::nullopt);
  pool::trim();
}

}  // namespace burnish::nn
