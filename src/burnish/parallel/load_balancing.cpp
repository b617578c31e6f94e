#include "burnish/parallel/load_balancing.h"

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
double cost_of_pictures(const nn::Decoder& model, const data::Images& pictures) {
  if (pictures.empty()) return 0;
  const nn::VisionSpec& spec = *model.spec().vision;
  const nn::ForwardMacs unit = nn::ForwardMacs::of(spec.layers, spec.hidden_size);
  const auto whole = static_cast<double>(std::ranges::count_if(
      spec.layers, [](const nn::LayerSpec& layer) { return layer.attention.window.size == 0; }));
  const double pair = unit.per_pair * whole / static_cast<double>(spec.layers.size());
  double cost = 0;
  for (const data::Image& picture : pictures) {
    const nn::PatchGrid grid = nn::PatchGrid::of(spec, picture);
    cost += static_cast<double>(grid.patches()) *
            (unit.per_token + pair * static_cast<double>(grid.area()));
  }
  return model.vision()->tower_parameters().frozen ? cost / 3 : cost;
}

}  // namespace

double tokens_per_patch(const nn::DecoderSpec& model, bool is_frozen) {
  if (!model.vision) return 0;
  const auto size = [](const std::vector<nn::LayerSpec>& layers, int64_t width) {
    return nn::ForwardMacs::of(layers, width).per_token / static_cast<double>(width);
  };
  const double share =
      size(model.vision->layers, model.vision->hidden_size) / size(model.layers, model.hidden_size);
  // A frozen one keeps only its output.
  return is_frozen ? share / static_cast<double>(model.vision->layers.size()) : share;
}

double forward_cost(const nn::Decoder& model, const data::Batch& batch) {
  const nn::ForwardMacs unit = nn::ForwardMacs::of(model.spec());
  const auto pairs =
      static_cast<double>(std::reduce(batch.positions.begin(), batch.positions.end()));
  return unit.per_token * static_cast<double>(batch.size()) + unit.per_pair * pairs +
         unit.per_target * static_cast<double>(batch.targets.ids.size()) +
         cost_of_pictures(model, batch.images);
}

data::Groups balance_across_ranks(std::span<const double> costs, int64_t ranks) {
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

data::Groups assign_micro_batches(const nn::Decoder& model, std::span<const WorkItem> items,
                                  int64_t budget) {
  const comm::Mesh& mesh = model.mesh();
  const comm::ParallelDims& layout = mesh.dims;
  const nn::ForwardMacs unit = nn::ForwardMacs::of(model.spec());
  std::vector<double> costs;
  costs.reserve(items.size());
  std::vector<int64_t> sizes;
  const double patch = tokens_per_patch(
      model.spec(), model.vision() != nullptr && model.vision()->tower_parameters().frozen);
  for (const WorkItem& item : items) {
    costs.push_back(unit.document(item.tokens, item.targets) +
                    cost_of_pictures(model, item.images));
    const auto patches = static_cast<double>(nn::count_patches(model.spec(), item.images));
    sizes.push_back(item.tokens + std::llround(patch * patches));
  }
  const data::Groups hands = balance_across_ranks(costs, mesh.data.size());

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
  if (mesh.is_single_process()) return split(hands[0], 0);

  const auto in_step =
      layout.needs_lockstep() ? std::span(hands) : std::span(hands).subspan(mesh.data.rank(), 1);
  const int64_t multiple = layout.virtual_stages > 1 ? layout.pp : 1;
  int64_t count = 1;
  for (const auto& hand : in_step) {
    if (layout.pp > 1)
      count = std::max(count, std::min(std::ssize(hand), kMicroBatchesPerStage * layout.pp));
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
