#include "burnish/nn/tower.h"

#include <ATen/ops/cat.h>

#include "burnish/ops/autograd.h"
#include "burnish/ops/device.h"

namespace burnish::nn {
namespace {

/// Keeps the tower's dropout apart from that of the language model's layers.
constexpr int64_t kFirstTowerLayer = int64_t{1} << 20;

Tensor joined_rows(const Tensors& parts, int64_t dim = 0) {
  return parts.size() > 1 ? at::cat(parts, dim) : parts[0];
}

}  // namespace

Tower::Tower(Parameters& parameters, const VisionSpec& spec)
    : spec_(spec),
      weights_(parameters.matrices),
      embedding_(parameters, spec.patch.embedding, spec.patch.size(), {spec.width}) {
  if (spec.table) {
    table_ = parameters.matrices.add_table(spec.table->name + ".weight",
                                           spec.table->side * spec.table->side, spec.width);
  }
  for (const LayerSpec& layer : spec.layers)
    layers_.emplace_back(parameters, layer, spec.width, kFirstTowerLayer + std::ssize(layers_));
  exit_.emplace(parameters, BranchSpec{.before = spec.final_norm}, spec.width);
}

int64_t Tower::run_patches(at::Device device) { return ops::is_gpu(device) ? 65536 : 1024; }

Tensor Tower::forward(std::span<const data::Picture> pictures,
                      const std::function<Tensor(const data::Picture&)>& pixels, const Pass& pass,
                      int64_t recomputed) const {
  Tensors outputs;
  Tensors patches;
  std::optional<PatchLayout> layout(spec_);
  std::vector<int32_t> keys;
  const auto finish = [&] {
    Pass own = pass;
    if (!keys.empty()) own.noise_keys = ops::to_tensor(std::exchange(keys, {}), device());
    outputs.push_back(run(std::exchange(patches, {}), *layout, std::move(own), recomputed));
    layout.emplace(spec_);
  };
  for (const data::Picture& picture : pictures) {
    const Grid grid = Grid::of(spec_, picture);
    const Tensor all = cut_into_patches(spec_, grid, pixels(picture));
    for (int64_t frame = 0, count = 0; frame < grid.frames; frame += count) {
      count = std::clamp<int64_t>((run_patches(device()) - layout->size()) / grid.area(), 1,
                                  grid.frames - frame);
      layout->add({count, grid.rows, grid.columns});
      picture.add_noise_keys(frame * grid.area(), count * grid.area(), keys);
      patches.push_back(all.narrow(0, frame * grid.area(), count * grid.area()));
      if (layout->size() >= run_patches(device())) finish();
    }
  }
  if (!patches.empty()) finish();
  return joined_rows(outputs);
}

Pass::Mixing Tower::mixing_for(const PatchLayout& layout) const {
  Pass::Mixing mixing;
  if (spec_.rotary) {
    const std::vector<int64_t> lengths(layout.size());
    mixing.angles = {ops::to_tensor(spec_.rotary->angles_at(layout.points, lengths), device())
                         .view({layout.size(), -1})};
  }
  for (const LayerSpec& layer : spec_.layers) {
    const Reach reach = layer.attention.reach;
    if (mixing.masks.contains(reach)) continue;
    const data::Intervals& visible = reach.window > 0 ? layout.windows : layout.frames;
    mixing.masks[reach] =
        ops::ColumnMask::on(device(), visible.first, visible.end, {layout.size()});
  }
  return mixing;
}

Tensor Tower::embed(const Tensor& patches, const PatchLayout& layout, const Pass& pass) const {
  const Tensor x = embedding_.forward(patches, pass);
  if (table_ == nullptr) return x.to(at::kFloat);
  Tensor positions = ops::embedding(ops::to_tensor(layout.table_rows, device()), *table_);
  if (positions.size(0) > layout.size()) {
    const Tensor weights = ops::to_tensor(layout.table_weights, device()).unsqueeze(1);
    positions = (positions * weights).unflatten(0, {layout.size(), -1}).sum(1);
  }
  return ops::add_into_wider(positions, x);
}

Tensor Tower::run(const Tensors& patches, const PatchLayout& layout, Pass pass,
                  int64_t recomputed) const {
  pass.mixing = std::make_shared<const Pass::Mixing>(mixing_for(layout));
  const auto shared = std::make_shared<const Pass>(std::move(pass));
  const Tensor host = joined_rows(patches).to(shared->type).contiguous();
  Tensor input =
      ops::upload(host.const_data_ptr(), host.numel(), shared->type, device()).view(host.sizes());
  const Tensor sources = spec_.window() > 0 ? ops::to_tensor(layout.sources, device()) : Tensor();
  if (sources.defined()) input = input.index_select(0, sources);

  Residual state{embed(input, layout, *shared), {}};
  Tensors taps(spec_.taps.size());
  for (int64_t index = 0; index < std::ssize(layers_); ++index) {
    state = index < recomputed ? layers_[index].forward_recomputed(state, shared)
                               : layers_[index].forward(state, *shared, {}, Saving::kAll);
    for (size_t tap = 1; tap < taps.size(); ++tap) {
      if (spec_.taps[tap].layers == index + 1) taps[tap] = state.sum().to(shared->type);
    }
  }
  taps[0] = exit_.value().enter(state, shared->type).input;
  Tensor out = joined_rows(taps, 1);
  if (sources.defined()) out = out.index_select(0, sources.argsort());
  return spec_.pools ? out.unflatten(0, {-1, spec_.block * spec_.block}).mean(1) : out;
}

std::vector<Adaptable*> Tower::adaptables() {
  std::vector<Adaptable*> all{&embedding_};
  for (Layer& layer : layers_) std::ranges::copy(layer.adaptables(), std::back_inserter(all));
  return all;
}

}  // namespace burnish::nn
