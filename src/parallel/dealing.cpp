#include "burnish/parallel/dealing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace burnish::parallel {
namespace {

/// With more items on a rank, the last ones dealt are small enough to even it out.
constexpr size_t kWorthTrading = 64;

/// Makes the trade of an item, for another or for none, that brings two ranks closest together.
bool trade(std::span<const double> costs, std::vector<int64_t>& heavy, std::vector<int64_t>& light,
           double& heavy_sum, double& light_sum) {
  const double gap = heavy_sum - light_sum;
  double best = gap * (1 - 1e-9);
  std::optional<std::pair<size_t, size_t>> chosen;
  const auto moved = [&](size_t i, size_t j) {
    return costs[heavy[i]] - (j < light.size() ? costs[light[j]] : 0);
  };
  for (size_t i = 0; i < heavy.size(); ++i) {
    for (size_t j = 0; j <= light.size(); ++j) {
      if (const double left = std::abs(gap - 2 * moved(i, j)); left < best) {
        best = left;
        chosen = {i, j};
      }
    }
  }
  if (!chosen) return false;
  const auto [i, j] = *chosen;
  heavy_sum -= moved(i, j);
  light_sum += moved(i, j);
  if (j < light.size()) {
    std::swap(heavy[i], light[j]);
  } else {
    light.push_back(heavy[i]);
    heavy.erase(heavy.begin() + static_cast<int64_t>(i));
  }
  return true;
}

/// In the units of the language model's costs, which stand for a forward and a backward pass.
double cost_of_pictures(const nn::Decoder& model, const data::Pictures& pictures) {
  if (pictures.empty()) return 0;
  const nn::VisionSpec& spec = *model.spec().vision;
  const nn::Costs unit = nn::Costs::of(spec.layers, spec.width);
  const auto whole = static_cast<double>(std::ranges::count_if(
      spec.layers, [](const nn::LayerSpec& layer) { return layer.attention.reach.window == 0; }));
  const double pair = unit.pair * whole / static_cast<double>(spec.layers.size());
  double cost = 0;
  for (const data::Picture& picture : pictures) {
    const nn::Grid grid = nn::Grid::of(spec, picture);
    cost += static_cast<double>(grid.patches()) *
            (unit.token + pair * static_cast<double>(grid.area()));
  }
  return model.vision()->tower_parameters().frozen ? cost / 3 : cost;
}

}  // namespace

double tokens_a_patch(const nn::DecoderSpec& model, bool is_frozen) {
  if (!model.vision) return 0;
  const auto size = [](const std::vector<nn::LayerSpec>& layers, int64_t width) {
    return nn::Costs::of(layers, width).token / static_cast<double>(width);
  };
  const double share =
      size(model.vision->layers, model.vision->width) / size(model.layers, model.width);
  // A frozen one keeps only its output.
  return is_frozen ? share / static_cast<double>(model.vision->layers.size()) : share;
}

double cost_of(const nn::Decoder& model, const data::Batch& batch) {
  const nn::Costs unit = nn::Costs::of(model.spec());
  const auto pairs =
      static_cast<double>(std::reduce(batch.positions.begin(), batch.positions.end()));
  return unit.token * static_cast<double>(batch.size()) + unit.pair * pairs +
         unit.target * static_cast<double>(batch.targets.ids.size()) +
         cost_of_pictures(model, batch.pictures);
}

data::Groups balance(std::span<const double> costs, int64_t ranks) {
  std::vector<int64_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  if (ranks == 1) return {order};
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t item) { return costs[item]; });
  data::Groups hands(ranks);
  std::vector<double> sums(ranks);
  const auto lightest = [&] { return std::ranges::min_element(sums) - sums.begin(); };
  for (const int64_t item : order) {
    const int64_t rank = lightest();
    hands[rank].push_back(item);
    sums[rank] += costs[item];
  }
  for (int64_t round = 0; round < 4 * ranks; ++round) {
    const int64_t heavy = std::ranges::max_element(sums) - sums.begin();
    const int64_t light = lightest();
    if (std::max(hands[heavy].size(), hands[light].size()) > kWorthTrading) break;
    if (!trade(costs, hands[heavy], hands[light], sums[heavy], sums[light])) break;
  }
  for (auto& hand : hands) std::ranges::sort(hand);
  return hands;
}

data::Groups deal(const nn::Decoder& model, std::span<const Item> items, int64_t budget) {
  const comm::Mesh& mesh = model.mesh();
  const comm::Layout& layout = mesh.layout;
  const nn::Costs unit = nn::Costs::of(model.spec());
  std::vector<double> costs;
  costs.reserve(items.size());
  std::vector<int64_t> sizes;
  const double patch = tokens_a_patch(
      model.spec(), model.vision() != nullptr && model.vision()->tower_parameters().frozen);
  for (const Item& item : items) {
    costs.push_back(unit.document(item.tokens, item.targets) +
                    cost_of_pictures(model, item.pictures));
    const auto patches = static_cast<double>(nn::count_patches(model.spec(), item.pictures));
    sizes.push_back(item.tokens + std::llround(patch * patches));
  }
  const data::Groups hands = balance(costs, mesh.data.size());

  const auto split = [&](const std::vector<int64_t>& hand, int64_t least) {
    std::vector<int64_t> lengths;
    lengths.reserve(hand.size());
    for (const int64_t item : hand) lengths.push_back(sizes[item]);
    data::Groups groups = data::split_evenly(lengths, budget, least);
    for (auto& group : groups) {
      for (int64_t& member : group) member = hand[member];
    }
    return groups;
  };
  if (mesh.alone()) return split(hands[0], 0);

  const auto in_step =
      layout.passes_in_step() ? std::span(hands) : std::span(hands).subspan(mesh.data.rank(), 1);
  const int64_t multiple = layout.chunks > 1 ? layout.pipeline : 1;
  int64_t count = 1;
  for (const auto& hand : in_step) {
    if (layout.pipeline > 1)
      count = std::max(count, std::min(std::ssize(hand), kBatchesAStage * layout.pipeline));
  }
  for (int64_t before = 0; count != before;) {
    before = count = (count + multiple - 1) / multiple * multiple;
    for (const auto& hand : in_step) count = std::max(count, std::ssize(split(hand, before)));
  }
  data::Groups own = split(hands[mesh.data.rank()], count);
  own.resize(count);
  return own;
}

}  // namespace burnish::parallel
