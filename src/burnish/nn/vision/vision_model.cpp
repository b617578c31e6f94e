#include "burnish/nn/vision/vision_model.h"

#include <ATen/ops/cat.h>

#include "burnish/kernels/cpu/threads.h"
#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

Tensor VisionEmbeddings::scatter_into(const Tensor& embeddings) const {
  if (rows.defined()) return embeddings.index_copy(0, rows, features[0].to(at::kFloat));
  // A rank with no picture must still go all the way back, as far as those that have one do.
  return ops::record({embeddings}, {embeddings}, requires_grad,
                     [](const Tensors& grads) { return grads; })[0];
}

Residual VisionEmbeddings::add_deepstack(const Residual& state, int64_t layers) const {
  if (layers >= std::ssize(features)) return state;
  return {state.stream.index_add(0, rows, features[layers].to(at::kFloat)), state.delta};
}

VisionModel::VisionModel(Parameters& model, std::shared_ptr<const VisionSpec> spec, int64_t width,
                         StageOwnership holding)
    : spec_(std::move(spec)),
      hidden_size_(width),
      on_this_stage_(holding != StageOwnership::kOtherStage),
      tower_parameters_(model.add_submodel(holding)),
      projector_parameters_(model.add_submodel(holding)),
      tower_(tower_parameters_, *spec_),
      projector_(projector_parameters_, *spec_) {}

VisionModel::PrefetchScope::PrefetchScope(const VisionModel* vision,
                                          std::optional<VisionTowerCache> cache)
    : vision_(vision != nullptr && !vision->queue_ ? vision : nullptr) {
  constexpr int64_t kMostThreads = 8;
  if (vision_ == nullptr) return;
  // On a CPU the tower takes far longer than the pixels, and has all the cores.
  vision_->queue_.emplace(vision_->values().is_cpu()
                              ? 1
                              : std::min<int64_t>(kernels::cpu::thread_count(), kMostThreads));
  vision_->cache_ = std::move(cache);
}

VisionModel::PrefetchScope::~PrefetchScope() {
  if (vision_ == nullptr) return;
  vision_->queue_.reset();
  vision_->cache_.reset();
}

VisionModel::LocalImages VisionModel::local_images(const data::Batch& batch) const {
  const comm::Mesh& mesh = tower_parameters_.matrices.mesh();
  const ContextSplit split(batch.size(), mesh);
  const comm::Range own = mesh.tensor.shard_range(split.local_index(split.padded_size()));
  LocalImages need;
  std::map<std::pair<uint64_t, std::optional<int32_t>>, int64_t> first_tokens;
  int64_t count = 0;
  for (data::Image picture : batch.images) {
    if (trains() && !batch.dropout_keys.empty())
      picture.dropout_key = batch.dropout_keys[picture.first];
    const std::vector<int64_t> slots = image_token_indices(*spec_, batch, picture);
    for (int64_t token = 0; token < std::ssize(slots); ++token) {
      const int64_t row = split.local_index(slots[token]) - own.first;
      if (!split.owns(slots[token]) || row < 0 || row >= own.size) continue;
      const auto [first, is_new] =
          first_tokens.try_emplace({picture.key, picture.dropout_key}, count);
      if (is_new) {
        need.images.push_back(picture);
        count += std::ssize(slots);
      }
      need.tokens.push_back(first->second + token);
      need.rows.push_back(row);
    }
  }
  return need;
}

void VisionModel::prefetch(const data::Batch& batch) const {
  if (!queue_ || !on_this_stage_) return;
  for (const data::Image& picture : local_images(batch).images) {
    if (!cache_ || !cache_->contains(picture.key)) queue_->prefetch(picture);
  }
}

Tensor VisionModel::run_tower(const data::Images& pictures, const ForwardContext& ctx,
                              int64_t recomputed) const {
  const auto pixels = [&](const data::Image& picture) {
    return queue_ ? queue_->take(picture) : picture.pixels();
  };
  return tower_.forward(pictures, pixels, ctx, recomputed);
}

Tensor VisionModel::frozen_outputs(const data::Images& pictures, const ForwardContext& ctx) const {
  const ops::NoGrad no_grad;
  const bool projects = projector_parameters_.frozen;
  const int64_t columns =
      std::ssize(spec_->outputs) * (projects ? hidden_size_ : spec_->hidden_size);
  Tensors outputs;
  data::Images missing;
  std::vector<int64_t> sizes;
  for (const data::Image& picture : pictures) {
    const PatchGrid grid = PatchGrid::of(*spec_, picture);
    const int64_t rows = projects || spec_->average_pool ? grid.tokens(*spec_) : grid.patches();
    outputs.push_back(cache_ ? cache_->find(picture.key, {rows, columns}, values().options())
                             : Tensor());
    if (outputs.back().defined()) continue;
    missing.push_back(picture);
    sizes.push_back(rows);
  }
  if (missing.empty()) return at::cat(outputs);
  Tensor made = run_tower(missing, ctx, 0);
  if (projects) made = projector_.forward(made, missing, ctx);
  const Tensors parts = made.split_with_sizes(sizes);
  for (size_t i = 0, next = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined()) continue;
    outputs[i] = parts[next++];
    if (cache_) cache_->insert(pictures[i].key, outputs[i]);
  }
  return missing.size() == pictures.size() ? made : at::cat(outputs);
}

VisionEmbeddings VisionModel::encode(const data::Batch& batch, int64_t recomputed) const {
  VisionEmbeddings sight{.requires_grad = trains()};
  const LocalImages need = local_images(batch);
  if (need.images.empty()) return sight;
  for (const Parameters* side : {&tower_parameters_, &projector_parameters_})
    side->matrices.zero().unshard(0);
  const ForwardContext ctx{
      .dtype = values().scalar_type(),
      .mlp_tile_tokens = 2 * VisionTower::patches_per_chunk(values().device())};
  Tensor x = tower_parameters_.frozen ? frozen_outputs(need.images, ctx)
                                      : run_tower(need.images, ctx, recomputed);
  if (sight.requires_grad) x = projector_.forward(x, need.images, ctx);
  sight.rows = ops::to_tensor(need.rows, x.device());
  sight.features = x.index_select(0, ops::to_tensor(need.tokens, x.device()))
                       .chunk(std::ssize(spec_->outputs), 1);
  return sight;
}

std::vector<Adaptable*> VisionModel::adaptables() {
  std::vector<Adaptable*> all = tower_parameters_.frozen ? decltype(all)() : tower_.adaptables();
  if (!projector_parameters_.frozen)
    std::ranges::copy(projector_.adaptables(), std::back_inserter(all));
  return all;
}

}  // namespace burnish::nn
