#include "burnish/nn/decoder.h"

#include <algorithm>
#include <memory>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/nn/token_split.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/device.h"
#include "burnish/ops/gemm.h"
#include "burnish/ops/linear.h"

namespace burnish::nn {

int64_t pass_tokens_for(at::Device device) {
  // A GPU must have enough work in each kernel to hide the launch of the next.
  return ops::is_gpu(device) ? 16384 : 1024;
}

Decoder::Decoder(DecoderSpec spec, comm::MeshPtr mesh)
    : spec_(std::move(spec)),
      mesh_(std::move(mesh)),
      chunks_(cut_into_chunks(spec_, mesh_->layout)),
      parameters_(mesh_) {
  FlatGroup& matrices = parameters_.matrices;
  const Holding at_end = holding_of(std::ssize(chunks_) - 1);
  Holding tables = holding_of(0);
  if (spec_.tied_head && chunks_.size() > 1 && tables != at_end)
    tables = tables == Holding::kOwn ? Holding::kTied : Holding::kTiedCopy;
  matrices.declare_as(tables);
  head_ = embedding_ =
      matrices.add_table(spec_.embedding + ".weight", spec_.vocab_size, spec_.width, Cut::kRows);
  if (spec_.learned_positions) {
    position_embedding_ = matrices.add_table(spec_.position_embedding + ".weight",
                                             *spec_.learned_positions, spec_.width);
  }
  matrices.end_unit();
  parameters_.declare_as(at_end);
  final_norm_.emplace(parameters_, spec_.final_norm, spec_.width);
  for (int64_t chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
    parameters_.declare_as(holding_of(chunk));
    for (int64_t index = chunks_[chunk].first; index < chunks_[chunk].end(); ++index) {
      layers_.emplace_back(parameters_, spec_.layers[index], spec_.width, index);
      matrices.end_unit();
    }
  }
  if (spec_.tied_head) return;
  head_ = matrices.add_table(spec_.head + ".weight", spec_.is_classifier ? 1 : spec_.vocab_size,
                             spec_.width, Cut::kRows);
  head_unit_ = matrices.end_unit();
}

Holding Decoder::holding_of(int64_t chunk) const {
  return chunk % mesh_->pipeline.size() == mesh_->pipeline.rank() ? Holding::kOwn
                                                                  : Holding::kElsewhere;
}

void Decoder::allocate(at::ScalarType type, at::Device device, bool exact) {
  parameters_.matrices.allocate(type, device, exact);
  parameters_.vectors.allocate(at::kFloat, device, exact);
}

Pass Decoder::prepare(const data::Batch& batch, const ForwardOptions& options) const {
  const TokenSplit split(batch.size(), *mesh_);
  const int64_t tokens = split.before(batch.size());
  Pass pass{.type = type(),
            .cache = options.cache,
            .fp8 = options.fp8,
            .tile_tokens = tile_tokens(),
            .tensor = mesh_->tensor,
            .keys = split.key_exchange()};
  if (spec_.rotary) {
    const auto angles = spec_.rotary->angles(split.own(batch.positions), split.own(batch.lengths));
    pass.angles = ops::to_tensor(angles, device()).view({tokens, -1});
  }
  for (const LayerSpec& layer : spec_.layers) {
    const int64_t window = layer.attention.window;
    if (pass.masks.contains(window)) continue;
    const data::Intervals visible =
        split.own_queries(window > 0 ? batch.within_window(window) : batch.visible);
    pass.masks[window] =
        ops::ColumnMask::on(device(), visible.first, visible.end,
                            {tokens, window, options.cache != nullptr, options.decoding});
  }
  if (!batch.noise_keys.empty()) {
    std::vector<int32_t> keys = split.own(batch.noise_keys);
    pass.noise_keys = ops::to_tensor(keys, device());
    if (pass.keys.gather) {
      keys.insert(keys.begin(), batch.noise_keys.begin(), batch.noise_keys.end());
      pass.attention_noise_keys = ops::to_tensor(keys, device());
    }
  }
  if (options.cache != nullptr) {
    pass.cache_slots = ops::to_tensor(
        std::vector(options.cache_slots.begin(), options.cache_slots.end()), device());
  }
  return pass;
}

Tensor Decoder::embed(const data::Batch& batch, const Pass& pass) const {
  const TokenSplit split(batch.size(), *mesh_);
  const Tensor ids = ops::to_tensor(split.own(batch.tokens), device());
  Tensor x;
  if (pass.tensor.alone()) {
    x = ops::embedding(ids, *embedding_, spec_.padding_row);
  } else {
    const comm::Range own = pass.tensor.range_of(spec_.vocab_size);
    const Tensor rows = ids.clamp(own.first, own.end() - 1);
    x = ops::embedding(rows - own.first, *embedding_, spec_.padding_row - own.first);
    x = sum_and_scatter_tokens(x.masked_fill(rows.ne(ids).unsqueeze(1), 0), pass.tensor);
  }
  if (position_embedding_ != nullptr) {
    const Tensor positions = ops::to_tensor(split.own(batch.positions), device());
    x = x + ops::embedding(pass.tensor.part_of(positions), *position_embedding_);
  }
  return ops::dropout(
      x, pass.stream_dropout(spec_.embedding_dropout, Hash().add("embedding").value32()));
}

Residual Decoder::run_layer(int64_t index, const Residual& in,
                            const std::shared_ptr<const Pass>& pass, const Recompute& recompute,
                            const Tensor& kept_rows) const {
  const Layer& layer = layers_[index];
  if (index + 1 == std::ssize(layers_)) {
    // The last layer's backward pass follows at once, so recomputing helps only by tiles.
    const int64_t rows =
        kept_rows.defined() ? kept_rows.numel() : in.stream.size(0) * pass->tensor.size();
    const bool tiled = recompute.any() && rows > tile_tokens();
    return layer.forward(in, *pass, kept_rows, tiled ? Saving::kAllButMlp : Saving::kAll);
  }
  if (index >= recompute.layers)
    return layer.forward(in, *pass, {}, index < recompute.mlps ? Saving::kAllButMlp : Saving::kAll);
  const auto run = [&layer, pass](const Tensors& inputs) {
    const Saving saving = c10::GradMode::is_enabled() ? Saving::kReplay : Saving::kAll;
    const Residual out = layer.forward({inputs[0], {}}, *pass, {}, saving);
    return Tensors{out.stream, out.delta};
  };
  const Tensors out = ops::recompute({in.sum()}, run);
  return {out[0], out[1]};
}

Residual Decoder::mark(const Residual& out, int64_t unit, int64_t lowest, bool last_pass) const {
  if (mesh_->layout.replicas() == 1) return out;
  Tensors both{out.stream};
  if (out.delta.defined()) both.push_back(out.delta);
  both = ops::record(both, both, false, [=, this](const Tensors& grads) {
    // The next unit's values are asked for first, as they are needed sooner than any sum. The
    // embeddings' gradient needs none.
    if (unit > 0) shards().prefetch(unit);
    if (unit > lowest) shards().prefetch(unit - 1);
    leave_unit(last_pass);
    unit_in_backward_ = unit;
    if (unit > 0) shards().use(unit);
    shards().open_gradient(unit);
    return grads;
  });
  return {both[0], both.size() > 1 ? both[1] : Tensor()};
}

void Decoder::leave_unit(bool last_pass) const {
  const std::optional<int64_t> unit = std::exchange(unit_in_backward_, std::nullopt);
  if (!unit) return;
  shards().drop(*unit);
  shards().reduce(*unit, last_pass);
}

Tensor Decoder::forward(const data::Batch& batch, const std::vector<int64_t>& rows,
                        const ForwardOptions& options) const {
  require(!mesh_->layout.splits_passes(),
          "A model that is split by tensor, pipeline or context can only train and evaluate. Load "
          "the saved model to use it.");
  return forward(0, {}, batch, rows, options);
}

Tensor Decoder::forward(int64_t chunk, const Tensor& stream, const data::Batch& batch,
                        const std::vector<int64_t>& rows, const ForwardOptions& options) const {
  const TokenSplit split(batch.size(), *mesh_);
  if (split.padded_size() > batch.size())
    return forward(chunk, stream, padded_to(batch, split.padded_size()), rows, options);
  // Recomputed layers need the pass after this call has returned.
  const auto pass = std::make_shared<const Pass>(prepare(batch, options));
  const comm::Range layers = chunks_.at(chunk);
  const bool is_last = layers.end() == std::ssize(layers_);
  const int64_t lowest = layers.first + 1;  // the first layer's unit
  if (parameters_.has_adapters()) parameters_.adapters.shards().use(0);
  Residual state{stream, {}};
  if (chunk == 0) {
    shards().prefetch(0);
    shards().prefetch(1);
    shards().use(0);
    state = mark({embed(batch, *pass), {}}, 0, lowest, options.last_pass);
    if (!keeps_table()) shards().drop(0);
  }
  std::vector<int64_t> own_rows;
  for (const int64_t row : rows) {
    if (is_last && split.owns(row)) own_rows.push_back(split.before(row));
  }
  const Tensor wanted = is_last ? ops::to_tensor(own_rows, device()) : Tensor();
  const bool picks_early = !own_rows.empty() && pass->tensor.alone();
  for (int64_t unit = lowest; unit <= layers.end(); ++unit) {
    shards().prefetch(unit);
    if (unit < layers.end() || is_last)
      shards().prefetch(unit < layers.end() ? unit + 1 : head_unit_);
    shards().use(unit);
    state = run_layer(unit - 1, state, pass, options.recompute, picks_early ? wanted : Tensor());
    state = mark(state, unit, lowest, options.last_pass);
    shards().drop(unit);
  }
  if (!is_last) return state.sum();
  const Tensor hidden = ops::add_norm(state.stream, state.delta, final_norm_->weights(), type()).y;
  return picks_early ? hidden : gather_tokens(hidden, pass->tensor).index_select(0, wanted);
}

Tensor Decoder::empty_stream(const data::Batch& batch) const {
  const int64_t tokens = TokenSplit(batch.size(), *mesh_).padded_size();
  return ops::empty({tokens / mesh_->context.size() / mesh_->tensor.size(), spec_.width},
                    at::TensorOptions(device()).dtype(at::kFloat));
}

void Decoder::backward(const Tensor& output, const Tensor& grad,
                       const ForwardOptions& options) const {
  ops::backward({output}, {grad});
  leave_unit(options.last_pass);
}

void Decoder::with_head(bool trains, const ForwardOptions& options,
                        const std::function<void()>& work) const {
  shards().use(head_unit_);
  if (trains) shards().open_gradient(head_unit_);
  work();
  shards().drop(head_unit_);
  if (trains && !keeps_table()) shards().reduce(head_unit_, options.last_pass);
}

Tensor Decoder::logits(const Tensor& hidden, int64_t classes) const {
  const Tensor head = classes > 0 ? head_->value.narrow(0, 0, classes) : head_->value;
  Tensor logits = ops::empty({hidden.size(0), head.size(0)}, hidden.options().dtype(at::kFloat));
  with_head(false, {}, [&] { ops::gemm_into(logits, hidden, head.t()); });
  return logits;
}

uint64_t Decoder::fingerprint() const {
  Hash hash = settings_;
  for (const FlatGroup* group :
       {&parameters_.matrices, &parameters_.vectors, &parameters_.adapters})
    group->add_values_to(hash);
  return mesh_->world.exchange("taking a model's fingerprint", std::vector{hash.value()})[0].at(0);
}

KvCache Decoder::make_cache(int64_t slots) const {
  KvCache cache;
  for (const LayerSpec& layer : spec_.layers) {
    // Zeroed, because a hidden slot is still multiplied by a weight of zero.
    const int64_t width = 2 * layer.attention.kv_heads * layer.attention.head_dim;
    cache.layers.push_back(ops::zeros({slots, width}, at::TensorOptions(device()).dtype(type())));
  }
  return cache;
}

std::vector<Linear*> Decoder::linears() {
  std::vector<Linear*> all;
  for (Layer& layer : layers_) std::ranges::copy(layer.linears(), std::back_inserter(all));
  return all;
}

int64_t Decoder::activation_bytes(int64_t tokens, const Recompute& recompute,
                                  int64_t head_bytes) const {
  tokens = (tokens + mesh_->context.size() - 1) / mesh_->context.size();
  const bool tiled = recompute.any() && tokens > tile_tokens();
  const int64_t at_once = tiled ? tile_tokens() : tokens;
  int64_t kept = 0;  // by the layers so far
  int64_t most = 0;
  for (int64_t chunk = mesh_->pipeline.rank(); chunk < std::ssize(chunks_);
       chunk += mesh_->pipeline.size()) {
    for (int64_t index = chunks_[chunk].first; index < chunks_[chunk].end(); ++index) {
      const auto [mlp, others] = layers_[index].saved_bytes(c10::elementSize(type()));
      const bool last = index + 1 == std::ssize(layers_);
      const bool whole = !last && index < recompute.layers;
      const bool keeps_mlp = last ? !tiled : !whole && index >= recompute.mlps;
      // In its backward pass a layer has all of its activations, and the gradients of some.
      const int64_t mlp_tokens = keeps_mlp ? tokens : at_once;
      most = std::max(most, kept + tokens * others * 7 / 4 + mlp_tokens * mlp * 5 / 3);
      kept += tokens *
              (whole ? spec_.width * 4 / mesh_->tensor.size() : others + (keeps_mlp ? mlp : 0));
    }
  }
  // A stage keeps the micro-batches that are on their way through the later ones.
  const int64_t later = mesh_->pipeline.size() - 1 - mesh_->pipeline.rank();
  const int64_t chunks = mesh_->layout.chunks;
  const int64_t ahead =
      chunks == 1 ? later * kept
                  : (2 * later + (chunks - 1) * (mesh_->pipeline.size() - 1)) * kept / chunks;
  return ahead + std::max(most, kept + (mesh_->is_last_stage() ? head_bytes : 0));
}

}  // namespace burnish::nn
