#include "burnish/nn/vision.h"

#include <ATen/ops/cat.h>

#include "burnish/kernels/cpu/threads.h"
#include "burnish/nn/token_split.h"
#include "burnish/ops/autograd.h"

namespace burnish::nn {

Tensor Sight::placed_in(const Tensor& embeddings) const {
  if (rows.defined()) return embeddings.index_copy(0, rows, features[0].to(at::kFloat));
  // A rank with no picture must still go all the way back, as far as those that have one do.
  return ops::record({embeddings}, {embeddings}, trains,
                     [](const Tensors& grads) { return grads; })[0];
}

Residual Sight::added_to(const Residual& state, int64_t layers) const {
  if (layers >= std::ssize(features)) return state;
  return {state.stream.index_add(0, rows, features[layers].to(at::kFloat)), state.delta};
}

Vision::Vision(Parameters& model, std::shared_ptr<const VisionSpec> spec, int64_t width,
               Holding holding)
    : spec_(std::move(spec)),
      width_(width),
      is_held_(holding != Holding::kElsewhere),
      tower_parameters_(model.add_side(holding)),
      projector_parameters_(model.add_side(holding)),
      tower_(tower_parameters_, *spec_),
      projector_(projector_parameters_, *spec_) {}

Vision::Session::Session(const Vision* vision, std::optional<TowerCache> cache)
    : vision_(vision != nullptr && !vision->queue_ ? vision : nullptr) {
  constexpr int64_t kMostThreads = 8;
  if (vision_ == nullptr) return;
  // On a CPU the tower takes far longer than the pixels, and has all the cores.
  vision_->queue_.emplace(vision_->values().is_cpu()
                              ? 1
                              : std::min<int64_t>(kernels::cpu::thread_count(), kMostThreads));
  vision_->cache_ = std::move(cache);
}

Vision::Session::~Session() {
  if (vision_ == nullptr) return;
  vision_->queue_.reset();
  vision_->cache_.reset();
}

Vision::Need Vision::need_of(const data::Batch& batch) const {
  const comm::Mesh& mesh = tower_parameters_.matrices.mesh();
  const TokenSplit split(batch.size(), mesh);
  const comm::Range own = mesh.tensor.range_of(split.before(split.padded_size()));
  Need need;
  std::map<std::pair<uint64_t, std::optional<int32_t>>, int64_t> first_tokens;
  int64_t count = 0;
  for (data::Picture picture : batch.pictures) {
    if (trains() && !batch.noise_keys.empty()) picture.noise_key = batch.noise_keys[picture.first];
    const std::vector<int64_t> slots = slots_of(*spec_, batch, picture);
    for (int64_t token = 0; token < std::ssize(slots); ++token) {
      const int64_t row = split.before(slots[token]) - own.first;
      if (!split.owns(slots[token]) || row < 0 || row >= own.size) continue;
      const auto [first, is_new] =
          first_tokens.try_emplace({picture.key, picture.noise_key}, count);
      if (is_new) {
        need.pictures.push_back(picture);
        count += std::ssize(slots);
      }
      need.tokens.push_back(first->second + token);
      need.rows.push_back(row);
    }
  }
  return need;
}

void Vision::foresee(const data::Batch& batch) const {
  if (!queue_ || !is_held_) return;
  for (const data::Picture& picture : need_of(batch).pictures) {
    if (!cache_ || !cache_->has(picture.key)) queue_->foresee(picture);
  }
}

Tensor Vision::through_tower(const data::Pictures& pictures, const Pass& pass,
                             int64_t recomputed) const {
  const auto pixels = [&](const data::Picture& picture) {
    return queue_ ? queue_->take(picture) : picture.pixels();
  };
  return tower_.forward(pictures, pixels, pass, recomputed);
}

Tensor Vision::frozen_outputs(const data::Pictures& pictures, const Pass& pass) const {
  const ops::NoGrad no_grad;
  const bool projects = projector_parameters_.frozen;
  const int64_t columns = std::ssize(spec_->taps) * (projects ? width_ : spec_->width);
  Tensors outputs;
  data::Pictures missing;
  std::vector<int64_t> sizes;
  for (const data::Picture& picture : pictures) {
    const Grid grid = Grid::of(*spec_, picture);
    const int64_t rows = projects || spec_->pools ? grid.tokens(*spec_) : grid.patches();
    outputs.push_back(cache_ ? cache_->find(picture.key, {rows, columns}, values().options())
                             : Tensor());
    if (outputs.back().defined()) continue;
    missing.push_back(picture);
    sizes.push_back(rows);
  }
  if (missing.empty()) return at::cat(outputs);
  Tensor made = through_tower(missing, pass, 0);
  if (projects) made = projector_.forward(made, missing, pass);
  const Tensors parts = made.split_with_sizes(sizes);
  for (size_t i = 0, next = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined()) continue;
    outputs[i] = parts[next++];
    if (cache_) cache_->keep(pictures[i].key, outputs[i]);
  }
  return missing.size() == pictures.size() ? made : at::cat(outputs);
}

Sight Vision::see(const data::Batch& batch, int64_t recomputed) const {
  Sight sight{.trains = trains()};
  const Need need = need_of(batch);
  if (need.pictures.empty()) return sight;
  for (const Parameters* side : {&tower_parameters_, &projector_parameters_})
    side->matrices.shards().use(0);
  const Pass pass{.type = values().scalar_type(),
                  .tile_tokens = 2 * Tower::run_patches(values().device())};
  Tensor x = tower_parameters_.frozen ? frozen_outputs(need.pictures, pass)
                                      : through_tower(need.pictures, pass, recomputed);
  if (sight.trains) x = projector_.forward(x, need.pictures, pass);
  sight.rows = ops::to_tensor(need.rows, x.device());
  sight.features =
      x.index_select(0, ops::to_tensor(need.tokens, x.device())).chunk(std::ssize(spec_->taps), 1);
  return sight;
}

std::vector<Adaptable*> Vision::adaptables() {
  std::vector<Adaptable*> all = tower_parameters_.frozen ? decltype(all)() : tower_.adaptables();
  if (!projector_parameters_.frozen)
    std::ranges::copy(projector_.adaptables(), std::back_inserter(all));
  return all;
}

}  // namespace burnish::nn
