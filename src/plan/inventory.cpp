#include "burnish/plan/inventory.h"

#include <algorithm>

namespace burnish::plan {
namespace {

using Outline = nn::FlatGroup::Outline;

void count_in(Matrices& part, const Outline& matrix) {
  const auto size = static_cast<double>(matrix.rows * matrix.columns);
  if (matrix.cut == nn::Cut::kExperts) {
    part.experts += size;
    return;
  }
  (matrix.cut == nn::Cut::kNone ? part.whole : part.cut) += size;
  part.edges += static_cast<double>(matrix.rows + matrix.columns);
  part.count += 1;
  part.largest = std::max(part.largest, size);
}

Matrices all_of(const nn::FlatGroup& group) {
  Matrices part;
  for (const Outline& matrix : group.outlines()) count_in(part, matrix);
  return part;
}

double bytes_of_a_code(const ops::QuantFormat& format) {
  const double scale = format.block == 0 ? 0 : (format.double_quant ? 1.0 : 4.0) / format.block;
  return (format.code == ops::Code::kInt8 ? 1 : 0.5) + scale;
}

void count_adapters(const nn::FlatGroup& group, Inventory& model) {
  // Anything wider is a copy of one of the base's matrices, and stands in for it.
  constexpr int64_t kMostRank = 512;
  model.adapters = all_of(group);
  model.adapters.edges = model.adapters.count = 0;
  const nn::ExpertsSpec* experts = model.spec.experts();
  for (const Outline& matrix : group.outlines()) {
    const int64_t rank = std::min(matrix.rows, matrix.columns);
    const bool of_experts = matrix.stacked > 1 && experts != nullptr;
    if (!of_experts && rank > kMostRank) continue;
    const double met = of_experts ? 1.0 * experts->router.top_k / matrix.stacked : 1;
    model.adapter_use += met * static_cast<double>(matrix.rows * matrix.columns);
    model.adapters.edges += of_experts ? 1.0 * experts->router.top_k * model.spec.width
                                       : static_cast<double>(matrix.rows + matrix.columns);
    model.adapters.count += 1;
  }
}

}  // namespace

Inventory Inventory::of(const nn::Decoder& model) {
  const nn::Parameters& parameters = model.parameters();
  Inventory own{.spec = model.spec(), .language_learns = !parameters.frozen};
  own.layers.resize(own.spec.layers.size());
  const auto part = [&](int64_t unit) -> Matrices& {
    return unit == 0 ? own.table : unit > std::ssize(own.layers) ? own.head : own.layers[unit - 1];
  };
  for (const nn::FlatGroup* group : parameters.layered()) {
    for (const Outline& matrix : group->outlines()) count_in(part(matrix.unit), matrix);
  }
  for (const nn::CodedMatrix& matrix : parameters.coded) {
    int64_t rows = 0;
    for (const nn::Part& each : matrix.parts) rows += each.rows;
    Matrices& layer = part(matrix.unit);
    (matrix.of_experts ? layer.coded_experts : layer.coded) +=
        static_cast<double>(rows * matrix.columns);
    if (matrix.of_experts) continue;
    layer.edges += static_cast<double>(rows + matrix.columns);
    layer.count += 1;
  }
  if (parameters.format) own.code_bytes = bytes_of_a_code(*parameters.format);
  const auto elements = [](const nn::FlatGroup& group) {
    double sum = 0;
    for (const Outline& vector : group.outlines()) sum += static_cast<double>(vector.rows);
    return sum;
  };
  own.vectors = elements(parameters.vectors);
  own.adapter_vectors = elements(parameters.adapter_vectors);
  count_adapters(parameters.adapters, own);
  // The base's weights get no gradient, and so take two products where an adapter's take three.
  own.adapter_use += 2.0 * parameters.adapter_extras.repeated / 3;
  own.adapter_kept = static_cast<double>(parameters.adapter_extras.kept);
  const std::vector<std::string>& outs = own.spec.layers[0].mlp.out.names;
  const auto adapts_mlp = [&](const nn::NamedTensor& tensor) {
    return !outs.empty() && tensor.name == nn::adapter_name(outs[0], 'A');
  };
  own.mlps_learn =
      own.trains_language() || std::ranges::any_of(parameters.adapters.wholes(), adapts_mlp);
  if (const nn::Vision* vision = model.vision()) {
    own.tower = all_of(vision->tower_parameters().matrices);
    own.projector = all_of(vision->projector_parameters().matrices);
    own.tower_learns = !vision->tower_parameters().frozen;
    own.projector_learns = !vision->projector_parameters().frozen;
    for (const auto& side : parameters.sides) own.vectors += elements(side->vectors);
  }
  return own;
}

double Inventory::language() const {
  double sum = table.total() + head.total();
  for (const Matrices& layer : layers) sum += layer.total();
  return sum;
}

double Inventory::trained_sight() const {
  if (is_adapted()) return 0;
  return (tower_learns ? tower.total() : 0) + (projector_learns ? projector.total() : 0);
}

double Inventory::parameters() const {
  return language() + tower.total() + projector.total() + vectors + adapters.total() +
         adapter_vectors;
}

double Inventory::trained() const {
  if (is_adapted()) return adapters.total() + adapter_vectors;
  return (language_learns ? language() + vectors : 0) + trained_sight();
}

}  // namespace burnish::plan
