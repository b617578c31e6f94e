#include "burnish/nn/vision/tower.h"

#include <ATen/ops/cat.h>

#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::nn {
namespace {

/// Offsets the tower's layer indices, so that its dropout sites differ from the decoder's.
constexpr int64_t kFirstTowerLayer = int64_t{1} << 20;

Tensor concatenated(const Tensors& parts, int64_t dim = 0) {
  return parts.size() > 1 ? at::cat(parts, dim) : parts[0];
}

}  // namespace

VisionTower::VisionTower(Parameters& parameters, const VisionSpec& spec)
    : spec_(spec),
      weights_(parameters.matrices),
      patch_embedding_(parameters, spec.patch.embedding, spec.patch.size(), {spec.hidden_size}) {
  if (spec.position_embedding) {
    position_embedding_ = parameters.matrices.add_embedding(
        spec.position_embedding->name + ".weight",
        spec.position_embedding->grid_size * spec.position_embedding->grid_size, spec.hidden_size);
  }
  for (const LayerSpec& layer : spec.layers)
    layers_.emplace_back(parameters, layer, spec.hidden_size,
                         kFirstTowerLayer + std::ssize(layers_));
  final_norm_.emplace(parameters, ResidualBranchSpec{.pre_norm = spec.final_norm},
                      spec.hidden_size);
}

int64_t VisionTower::patches_per_chunk(at::Device device) {
  return ops::is_gpu(device) ? 65536 : 1024;
}

Tensor VisionTower::forward(std::span<const data::Image> images,
                            const std::function<Tensor(const data::Image&)>& pixels,
                            const ForwardContext& ctx, int64_t recomputed) const {
  Tensors outputs;
  Tensors patches;
  std::optional<PatchLayout> layout(spec_);
  std::vector<int32_t> keys;
  const auto finish = [&] {
    ForwardContext chunk_ctx = ctx;
    if (!keys.empty()) chunk_ctx.dropout_keys = ops::to_tensor(std::exchange(keys, {}), device());
    outputs.push_back(
        forward_chunk(std::exchange(patches, {}), *layout, std::move(chunk_ctx), recomputed));
    layout.emplace(spec_);
  };
  for (const data::Image& image : images) {
    const PatchGrid grid = PatchGrid::of(spec_, image);
    const Tensor all = patchify(spec_, grid, pixels(image));
    for (int64_t frame = 0, count = 0; frame < grid.frames; frame += count) {
      count = std::clamp<int64_t>((patches_per_chunk(device()) - layout->size()) / grid.area(), 1,
                                  grid.frames - frame);
      layout->add({count, grid.rows, grid.columns});
      image.add_dropout_keys(frame * grid.area(), count * grid.area(), keys);
      patches.push_back(all.narrow(0, frame * grid.area(), count * grid.area()));
      if (layout->size() >= patches_per_chunk(device())) finish();
    }
  }
  if (!patches.empty()) finish();
  return concatenated(outputs);
}

ForwardContext::MixerContext VisionTower::make_mixer_context(const PatchLayout& layout) const {
  ForwardContext::MixerContext mixer_ctx;
  if (spec_.rotary) {
    const std::vector<int64_t> lengths(layout.size());
    mixer_ctx.cos_sin = {ops::to_tensor(spec_.rotary->cos_sin_at(layout.points, lengths), device())
                             .view({layout.size(), -1})};
  }
  for (const LayerSpec& layer : spec_.layers) {
    const AttentionWindow window = layer.attention.window;
    if (mixer_ctx.masks.contains(window)) continue;
    const data::Intervals& visible = window.size > 0 ? layout.windows : layout.frames;
    mixer_ctx.masks[window] =
        ops::ColumnMask::create(device(), visible.first, visible.end, {layout.size()});
  }
  return mixer_ctx;
}

Tensor VisionTower::embed(const Tensor& patches, const PatchLayout& layout,
                          const ForwardContext& ctx) const {
  const Tensor x = patch_embedding_.forward(patches, ctx);
  if (position_embedding_ == nullptr) return x.to(at::kFloat);
  Tensor positions =
      ops::embedding(ops::to_tensor(layout.position_rows, device()), *position_embedding_);
  if (positions.size(0) > layout.size()) {
    const Tensor weights = ops::to_tensor(layout.position_weights, device()).unsqueeze(1);
    positions = (positions * weights).unflatten(0, {layout.size(), -1}).sum(1);
  }
  return ops::residual_add(positions, x);
}

Tensor VisionTower::forward_chunk(const Tensors& patches, const PatchLayout& layout,
                                  ForwardContext ctx, int64_t recomputed) const {
  ctx.mixer = std::make_shared<const ForwardContext::MixerContext>(make_mixer_context(layout));
  const auto shared = std::make_shared<const ForwardContext>(std::move(ctx));
  const Tensor host = concatenated(patches).to(shared->dtype).contiguous();
  Tensor input =
      ops::upload(host.const_data_ptr(), host.numel(), shared->dtype, device()).view(host.sizes());
  const Tensor sources = spec_.window() > 0 ? ops::to_tensor(layout.sources, device()) : Tensor();
  if (sources.defined()) input = input.index_select(0, sources);

  Residual state{embed(input, layout, *shared), {}};
  Tensors features(spec_.outputs.size());
  for (int64_t index = 0; index < std::ssize(layers_); ++index) {
    state = index < recomputed ? layers_[index].forward_checkpointed(state, shared)
                               : layers_[index].forward(state, *shared, {}, RecomputePolicy::kNone);
    for (size_t output = 1; output < features.size(); ++output) {
      if (spec_.outputs[output].layers == index + 1)
        features[output] = state.sum().to(shared->dtype);
    }
  }
  features[0] = final_norm_.value().pre_block(state, shared->dtype).hidden;
  Tensor out = concatenated(features, 1);
  if (sources.defined()) out = out.index_select(0, sources.argsort());
  return spec_.average_pool
             ? out.unflatten(0, {-1, spec_.spatial_merge_size * spec_.spatial_merge_size}).mean(1)
             : out;
}

std::vector<Adaptable*> VisionTower::adaptables() {
  std::vector<Adaptable*> all{&patch_embedding_};
  for (TransformerLayer& layer : layers_)
    std::ranges::copy(layer.adaptables(), std::back_inserter(all));
  return all;
}

}  // namespace burnish::nn
