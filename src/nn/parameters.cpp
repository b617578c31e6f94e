#include "burnish/nn/parameters.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/pool.h"

namespace burnish::nn {

Parameters& Parameters::add_side(Holding holding) {
  Parameters& side = *sides.emplace_back(std::make_unique<Parameters>(shared_mesh_, true));
  side.declare_as(holding);
  return side;
}

const comm::Mesh& Parameters::mesh() const {
  static const comm::MeshPtr kAlone = comm::Mesh::solo();
  return is_side_ ? *kAlone : *shared_mesh_;
}

bool Parameters::holds_vectors(const FlatGroup* group) const {
  return group == &vectors || group == &adapter_vectors ||
         std::ranges::any_of(sides, [&](const auto& side) { return group == &side->vectors; });
}

std::vector<FlatGroup*> Parameters::all() {
  std::vector groups{&matrices, &vectors, &adapters, &experts, &adapter_vectors};
  for (const auto& side : sides) groups.insert(groups.end(), {&side->matrices, &side->vectors});
  return groups;
}

std::vector<const FlatGroup*> Parameters::all() const {
  std::vector groups{&matrices, &vectors, &adapters, &experts, &adapter_vectors};
  for (const auto& side : sides) groups.insert(groups.end(), {&side->matrices, &side->vectors});
  return groups;
}

std::vector<FlatGroup*> Parameters::base_groups(bool with_frozen) {
  std::vector<FlatGroup*> groups;
  for (FlatGroup* group : {&matrices, &vectors, &experts}) {
    const bool is_used = group != &experts || has_experts();
    if (is_used && (with_frozen || !frozen)) groups.push_back(group);
  }
  for (const auto& side : sides) {
    for (FlatGroup* group : {&side->matrices, &side->vectors}) {
      if (group->whole_size() > 0 && (with_frozen || !side->frozen)) groups.push_back(group);
    }
  }
  return groups;
}

void require_coded_layout(const comm::Layout& layout) {
  if (layout.tensor == 1 && layout.expert == 1) return;
  comm::Layout whole = layout;
  whole.tensor = whole.expert = 1;
  layout.refuse("A quantised base needs each matrix whole on one rank", whole);
}

const CodedMatrix* Parameters::add_coded(std::vector<Part> parts, int64_t columns, bool transposed,
                                         bool of_experts) {
  require_coded_layout(mesh().layout);
  require_countable(parts, columns);
  return &coded.emplace_back(std::move(parts), columns, transposed,
                             matrices.holding() != Holding::kElsewhere, matrices.shards().units(),
                             of_experts);
}

void Parameters::allocate(const std::vector<FlatGroup*>& groups, at::ScalarType type,
                          at::Device device, bool exact) const {
  for (FlatGroup* group : groups)
    group->allocate(holds_vectors(group) ? at::kFloat : type, device, exact);
}

void Parameters::allocate_coded(at::Device device) {
  for (CodedMatrix& matrix : coded) {
    int64_t rows = 0;
    for (const Part& part : matrix.parts) rows += part.rows;
    if (format && matrix.is_held && !matrix.values)
      matrix.values.emplace(rows, matrix.columns, *format, device);
  }
}

void Parameters::finish_gradients() const {
  const bool has_vectors = adapter_vectors.grads().defined();
  if (!mesh().alone()) {
    (has_adapters() ? adapters : vectors).shards().reduce(0, true);
    if (has_vectors) adapter_vectors.shards().reduce(0, true);
    for (const auto& side : sides) {
      for (const FlatGroup* group : {&side->matrices, &side->vectors})
        group->shards().reduce(0, true);
    }
    mesh().lane().drain();
    for (const FlatGroup* group : all()) {
      if (group->grads().defined()) group->sum_repeated_gradients();
    }
  }
  if (has_vectors) adapter_vectors.drop_idle_gradients();
  if (adapters.grads().defined()) adapters.drop_idle_gradients();
}

void Parameters::require_trainable() const {
  require(has_adapters() || !format,
          "A quantised model is frozen, so it needs an adapter to train. Set use_peft, or load it "
          "in floats.");
}

GradientScope::GradientScope(Parameters& parameters, at::ScalarType type)
    : groups_(parameters.trainable()) {
  parameters.require_trainable();
  for (FlatGroup* group : groups_)
    group->set_gradients(parameters.holds_vectors(group) ? at::kFloat : type);
}

GradientScope::~GradientScope() {
  for (FlatGroup* group : groups_) group->set_gradients(std::nullopt);
  pool::trim();
}

}  // namespace burnish::nn
