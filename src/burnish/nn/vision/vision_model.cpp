#include "burnish/nn/vision/vision_model.h"

#include <ATen/ops/cat.h>

#include "burnish/kernels/cpu/threads.h"
#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

Tensor VisionEmbeddings::scatter_into(const Tensor& embeddings) const {
  if (rows.defined()) return embeddings.index_copy(0, rows, features[0].to(at::kFloat));
  // A rank with no image must still run backward as far as the ranks that have one.
  return ops::record({embeddings}, {embeddings}, requires_grad,
                     [](const Tensors& grads) { return grads; })[0];
}

Residual VisionEmbeddings::add_deepstack(const Residual& state, int64_t layers) const {
  if (layers >= std::ssize(features)) return state;
  return {state.stream.index_add(0, rows, features[layers].to(at::kFloat)), state.delta};
}

VisionModel::VisionModel(Parameters& model, std::shared_ptr<const VisionSpec> spec,
                         int64_t hidden_size, StageOwnership ownership)
    : spec_(std::move(spec)),
      hidden_size_(hidden_size),
      on_this_stage_(ownership != StageOwnership::kOtherStage),
      tower_parameters_(model.add_submodel(ownership)),
      projector_parameters_(model.add_submodel(ownership)),
      tower_(tower_parameters_, *spec_),
      projector_(projector_parameters_, *spec_) {}

VisionModel::PrefetchScope::PrefetchScope(const VisionModel* vision,
                                          std::optional<VisionTowerCache> cache)
    : vision_(vision != nullptr && !vision->queue_ ? vision : nullptr) {
  constexpr int64_t kMaxThreads = 8;
  if (vision_ == nullptr) return;
  // On a CPU the tower uses all cores, and takes far longer than preprocessing.
  vision_->queue_.emplace(vision_->values().is_cpu()
                              ? 1
                              : std::min<int64_t>(kernels::cpu::thread_count(), kMaxThreads));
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
  const comm::Range local = mesh.tensor.shard_range(split.local_index(split.padded_size()));
  LocalImages needed;
  std::map<std::pair<uint64_t, std::optional<int32_t>>, int64_t> first_tokens;
  int64_t count = 0;
  for (data::Image image : batch.images) {
    if (trains() && !batch.dropout_keys.empty())
      image.dropout_key = batch.dropout_keys[image.first];
    const std::vector<int64_t> slots = image_token_indices(*spec_, batch, image);
    for (int64_t token = 0; token < std::ssize(slots); ++token) {
      const int64_t row = split.local_index(slots[token]) - local.first;
      if (!split.owns(slots[token]) || row < 0 || row >= local.size) continue;
      const auto [first, is_new] = first_tokens.try_emplace({image.key, image.dropout_key}, count);
      if (is_new) {
        needed.images.push_back(image);
        count += std::ssize(slots);
      }
      needed.tokens.push_back(first->second + token);
      needed.rows.push_back(row);
    }
  }
  return needed;
}

void VisionModel::prefetch(const data::Batch& batch) const {
  if (!queue_ || !on_this_stage_) return;
  for (const data::Image& image : local_images(batch).images) {
    if (!cache_ || !cache_->contains(image.key)) queue_->prefetch(image);
  }
}

Tensor VisionModel::run_tower(const data::Images& images, const ForwardContext& ctx,
                              int64_t recomputed) const {
  const auto pixels = [&](const data::Image& image) {
    return queue_ ? queue_->take(image) : image.pixels();
  };
  return tower_.forward(images, pixels, ctx, recomputed);
}

Tensor VisionModel::frozen_outputs(const data::Images& images, const ForwardContext& ctx) const {
  const ops::NoGrad no_grad;
  const bool projects = projector_parameters_.frozen;
  const int64_t columns =
      std::ssize(spec_->outputs) * (projects ? hidden_size_ : spec_->hidden_size);
  Tensors outputs;
  data::Images missing;
  std::vector<int64_t> sizes;
  for (const data::Image& image : images) {
    const PatchGrid grid = PatchGrid::of(*spec_, image);
    const int64_t rows = projects || spec_->average_pool ? grid.tokens(*spec_) : grid.patches();
    outputs.push_back(cache_ ? cache_->find(image.key, {rows, columns}, values().options())
                             : Tensor());
    if (outputs.back().defined()) continue;
    missing.push_back(image);
    sizes.push_back(rows);
  }
  if (missing.empty()) return at::cat(outputs);
  Tensor computed = run_tower(missing, ctx, 0);
  if (projects) computed = projector_.forward(computed, missing, ctx);
  const Tensors parts = computed.split_with_sizes(sizes);
  for (size_t i = 0, next = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined()) continue;
    outputs[i] = parts[next++];
    if (cache_) cache_->insert(images[i].key, outputs[i]);
  }
  return missing.size() == images.size() ? computed : at::cat(outputs);
}

VisionEmbeddings VisionModel::encode(const data::Batch& batch, int64_t recomputed) const {
  VisionEmbeddings embeddings{.requires_grad = trains()};
  const LocalImages needed = local_images(batch);
  if (needed.images.empty()) return embeddings;
  for (const Parameters* submodel : {&tower_parameters_, &projector_parameters_})
    submodel->matrices.zero().unshard(0);
  const ForwardContext ctx{
      .dtype = values().scalar_type(),
      .mlp_tile_tokens = 2 * VisionTower::patches_per_chunk(values().device())};
  Tensor x = tower_parameters_.frozen ? frozen_outputs(needed.images, ctx)
                                      : run_tower(needed.images, ctx, recomputed);
  if (embeddings.requires_grad) x = projector_.forward(x, needed.images, ctx);
  embeddings.rows = ops::to_tensor(needed.rows, x.device());
  embeddings.features = x.index_select(0, ops::to_tensor(needed.tokens, x.device()))
                            .chunk(std::ssize(spec_->outputs), 1);
  return embeddings;
}

std::vector<Adaptable*> VisionModel::adaptables() {
  std::vector<Adaptable*> all = tower_parameters_.frozen ? decltype(all)() : tower_.adaptables();
  if (!projector_parameters_.frozen)
    std::ranges::copy(projector_.adaptables(), std::back_inserter(all));
  return all;
}

}  // namespace burnish::nn
