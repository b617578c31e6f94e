#include "burnish/nn/decoder.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <memory>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/nn/token_split.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/cross_entropy.h"
#include "burnish/ops/device.h"
#include "burnish/ops/linear.h"
#include "burnish/ops/phases.h"

namespace burnish::nn {
namespace {

/// Those of `rows` that this context rank has, as places in its hidden states of all depths.
std::vector<int64_t> own_rows(const data::Batch& batch, const std::vector<int64_t>& rows,
                              const TokenSplit& split, bool predicts) {
  std::vector<int64_t> own;
  for (size_t i = 0; i < rows.size(); ++i) {
    const int64_t depth = predicts ? batch.targets.depths.at(i) : 0;
    if (split.owns(rows[i]))
      own.push_back(depth * split.before(batch.size()) + split.before(rows[i]));
  }
  return own;
}

std::shared_ptr<const Pass> reading_only(Pass pass, const Tensor& rows) {
  pass.unread =
      pass.repeats.new_ones({pass.repeats.size(0), 1}, at::kBool).index_fill_(0, rows, false);
  return std::make_shared<const Pass>(std::move(pass));
}

}  // namespace

int64_t pass_tokens_for(at::Device device) {
  // A GPU must have enough work in each kernel to hide the launch of the next.
  return ops::is_gpu(device) ? 16384 : 1024;
}

int64_t pass_tokens_for(const DecoderSpec& model, at::Device device) {
  constexpr int64_t kMostTimes = 4;
  const ExpertsSpec* experts = model.experts();
  const bool sparse = experts != nullptr && device.is_cpu();
  return pass_tokens_for(device) *
         (sparse ? std::min(experts->count / experts->router.top_k, kMostTimes) : 1);
}

Decoder::Decoder(DecoderSpec spec, comm::MeshPtr mesh, std::optional<ops::QuantFormat> format)
    : spec_(std::move(spec)),
      mesh_(std::move(mesh)),
      chunks_(cut_into_chunks(spec_, mesh_->layout)),
      parameters_(mesh_) {
  FlatGroup& matrices = parameters_.matrices;
  const Holding at_end = holding_of(std::ssize(chunks_) - 1);
  parameters_.format = format;
  matrices.declare_as(table_holding(spec_.tied_head));
  head_ = embedding_ =
      matrices.add_table(spec_.embedding + ".weight", spec_.vocab_size, spec_.width, Cut::kRows);
  if (spec_.learned_positions) {
    position_embedding_ = matrices.add_table(spec_.position_embedding + ".weight",
                                             *spec_.learned_positions, spec_.width);
  }
  parameters_.end_unit();
  parameters_.declare_as(at_end);
  exit_.emplace(parameters_, BranchSpec{.before = spec_.final_norm, .hyper = spec_.final_hyper},
                spec_.width);
  for (int64_t chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
    parameters_.declare_as(holding_of(chunk));
    for (int64_t index = chunks_[chunk].first; index < chunks_[chunk].end(); ++index) {
      layers_.emplace_back(parameters_, spec_.layers[index], spec_.width, index);
      if (const auto& predictor = spec_.layers[index].predictor)
        predictors_.emplace_back(parameters_, *predictor, spec_.width);
      parameters_.end_unit();
    }
  }
  if (spec_.vision) vision_.emplace(parameters_, spec_.vision, spec_.width, holding_of(0));
  if (spec_.tied_head) return;
  head_ = matrices.add_table(spec_.head + ".weight", spec_.is_classifier ? 1 : spec_.vocab_size,
                             spec_.width, Cut::kRows);
  head_unit_ = parameters_.end_unit();
}

Holding Decoder::holding_of(int64_t chunk) const {
  return chunk % mesh_->pipeline.size() == mesh_->pipeline.rank() ? Holding::kOwn
                                                                  : Holding::kElsewhere;
}

Holding Decoder::table_holding(bool tied) const {
  const Holding first = holding_of(0);
  if (!tied || first == holding_of(std::ssize(chunks_) - 1)) return first;
  return first == Holding::kOwn ? Holding::kTied : Holding::kTiedCopy;
}

void Decoder::allocate(at::ScalarType type, at::Device device, bool exact) {
  parameters_.allocate(parameters_.base(), type, device, exact);
  parameters_.allocate_coded(device);
}

int64_t Decoder::tile_tokens() const {
  // Each tile would be a collective, and ranks have different numbers of them.
  return mesh_->experts.alone() ? 2 * pass_tokens() : INT64_MAX;
}

bool Decoder::runs_in_step() const {
  return parameters_.matrices.shards().gathers() ||
         (parameters_.has_experts() && !mesh_->experts.alone());
}

Tensor Decoder::look_up(const std::vector<int64_t>& tokens, const Pass& pass) const {
  const Tensor ids = ops::to_tensor(tokens, device());
  Tensor x;
  if (pass.tensor.alone()) {
    x = ops::embedding(ids, *embedding_, spec_.padding_row);
    if (embedding_adapter_) x = embedding_adapter_->looked_up(x, tokens, spec_.padding_row);
  } else {
    const comm::Range own = pass.tensor.range_of(spec_.vocab_size);
    const Tensor rows = ids.clamp(own.first, own.end() - 1);
    x = ops::embedding(rows - own.first, *embedding_, spec_.padding_row - own.first);
    x = sum_and_scatter_tokens(x.masked_fill(rows.ne(ids).unsqueeze(1), 0), pass.tensor);
  }
  return spec_.embedding_scale != 1 ? x * spec_.embedding_scale : x;
}

Tensor Decoder::embed(const data::Batch& batch, const Pass& pass) const {
  const TokenSplit split(batch.size(), *mesh_);
  Tensor x = look_up(split.own(batch.tokens), pass);
  if (position_embedding_ != nullptr) {
    const Tensor positions =
        ops::to_tensor(split.own(batch.positions), device()) + spec_.prefix_length;
    x = x + ops::embedding(pass.tensor.part_of(positions), *position_embedding_);
  }
  x = ops::dropout(x,
                   pass.stream_dropout(spec_.embedding_dropout, Hash().add("embedding").value32()));
  Tensors parts(spec_.stream_width() / spec_.width, x);
  for (int64_t depth = 1; depth <= std::ssize(predictors_); ++depth)
    parts.push_back(look_up(split.own(batch.tokens_ahead(depth)), pass));
  return parts.size() > 1 ? at::cat(parts, 1) : x;
}

Residual Decoder::run_layer(int64_t index, const Residual& in,
                            const std::shared_ptr<const Pass>& pass, const ForwardOptions& options,
                            const Tensor& kept_rows) const {
  const ops::Span span("layer", index);
  const Recompute& recompute = options.recompute;
  const Layer& layer = layers_[index];
  if (index + 1 == layers_run(options)) {
    // The last layer's backward pass follows at once, so recomputing helps only by tiles.
    const int64_t rows =
        kept_rows.defined() ? kept_rows.numel() : in.stream.size(0) * pass->tensor.size();
    const bool tiled = recompute.any() && rows > tile_tokens();
    return layer.forward(in, *pass, kept_rows, tiled ? Saving::kAllButMlp : Saving::kAll);
  }
  if (index >= recompute.layers)
    return layer.forward(in, *pass, {}, index < recompute.mlps ? Saving::kAllButMlp : Saving::kAll);
  return layer.forward_recomputed(in, pass);
}

Residual Decoder::mark(const Residual& out, int64_t unit, int64_t lowest, bool last_pass) const {
  if (mesh_->layout.replicas() == 1) return out;
  return Residual::of(ops::record(out.list(), out.list(), false, [=, this](const Tensors& grads) {
    // The next unit's values are asked for first, as they are needed sooner than any sum. The
    // embeddings' gradient needs none.
    if (unit > 0) parameters_.for_units(&Shards::prefetch, unit);
    if (unit > lowest) parameters_.for_units(&Shards::prefetch, unit - 1);
    leave_unit(last_pass);
    unit_in_backward_ = unit;
    if (unit > 0) parameters_.for_units(&Shards::use, unit);
    parameters_.for_units(&Shards::open_gradient, unit);
    return grads;
  }));
}

void Decoder::leave_unit(bool last_pass) const {
  const std::optional<int64_t> unit = std::exchange(unit_in_backward_, std::nullopt);
  if (!unit) return;
  parameters_.for_units(&Shards::drop, *unit);
  parameters_.for_units(&Shards::reduce, *unit, last_pass);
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
  expect(vision_ || batch.pictures.empty(), "Decoder: it has no tower for the batch's pictures");
  const TokenSplit split(batch.size(), *mesh_);
  if (split.padded_size() > batch.size())
    return forward(chunk, stream, padded_to(batch, split.padded_size()), rows, options);
  // Recomputed layers need the pass after this call has returned.
  const auto pass = std::make_shared<const Pass>(prepare(batch, options));
  const bool is_last = chunk + 1 == std::ssize(chunks_);
  const int64_t lowest = chunks_.at(chunk).first + 1;  // the first layer's unit
  const int64_t highest = is_last ? layers_run(options) : chunks_[chunk].end();
  const int64_t trunk = spec_.trunk();
  if (parameters_.has_adapters()) parameters_.adapters.shards().use(0);
  Residual state{stream, {}};
  Sight sight;
  if (chunk == 0) {
    parameters_.for_units(&Shards::prefetch, 0);
    parameters_.for_units(&Shards::prefetch, 1);
    if (vision_) sight = vision_->see(batch, options.recompute.tower);
    parameters_.for_units(&Shards::use, 0);
    state = mark({sight.placed_in(embed(batch, *pass)), {}}, 0, lowest, options.last_pass);
    if (!keeps_table()) parameters_.for_units(&Shards::drop, 0);
  }
  Tensor ahead;
  if (!predictors_.empty()) {
    const Tensors parts = state.stream.split_with_sizes(
        {spec_.stream_width(), std::ssize(predictors_) * spec_.width}, 1);
    state.stream = parts[0].contiguous();
    ahead = parts[1];
  }
  const Tensor wanted =
      is_last ? ops::to_tensor(own_rows(batch, rows, split, options.predicts), device()) : Tensor();
  // The load on experts is that of all tokens, so all are routed, though only some need go on.
  const bool routes_all = options.load != nullptr && layers_[highest - 1].experts();
  const bool picks_early =
      is_last && wanted.numel() > 0 && pass->tensor.alone() && !routes_all && highest == trunk;
  Tensors hidden;  // of the trunk, and then of each predictor
  const auto leave = [&] {
    const Branch& exit = hidden.empty() ? *exit_ : predictors_[hidden.size() - 1].exit();
    return hidden.emplace_back(exit.enter(state, type()).input);
  };
  for (int64_t unit = lowest; unit <= highest; ++unit) {
    parameters_.for_units(&Shards::prefetch, unit);
    if (unit < highest || is_last)
      parameters_.for_units(&Shards::prefetch, unit < highest ? unit + 1 : head_unit_);
    parameters_.for_units(&Shards::use, unit);
    if (const int64_t which = unit - trunk - 1; which >= 0)
      state = predictors_[which].enter(state, leave(),
                                       ahead.narrow(1, which * spec_.width, spec_.width), *pass);
    const bool skips =
        routes_all && unit == highest && is_last && highest == trunk && mesh_->tensor.alone();
    state = run_layer(unit - 1, state, skips ? reading_only(*pass, wanted) : pass, options,
                      picks_early ? wanted : Tensor());
    state = mark(sight.added_to(state, unit), unit, lowest, options.last_pass);
    parameters_.for_units(&Shards::drop, unit);
  }
  if (!is_last) return ahead.defined() ? at::cat({state.sum(), ahead}, 1) : state.sum();
  leave();
  for (Tensor& each : hidden)
    each = gather_tokens(spec_.logit_scale != 1 ? each * spec_.logit_scale : each, pass->tensor);
  const Tensor all = hidden.size() > 1 ? at::cat(hidden) : hidden[0];
  return for_head(picks_early ? all : all.index_select(0, wanted), wanted, *pass);
}

void Decoder::walk(std::span<const data::Batch> batches, const InputWatch& watch,
                   const std::function<void(int64_t)>& revise) const {
  const ops::NoGrad no_grad;
  std::vector<std::pair<Pass, Tensor>> streams;
  for (const data::Batch& batch : batches) {
    const Pass pass = prepare(batch, {});
    streams.emplace_back(pass, embed(batch, pass));
  }
  for (int64_t index = 0; index < spec_.trunk(); ++index) {
    const auto run = [&](Pass pass, const Tensor& stream, const InputWatch* watcher) {
      pass.watch = watcher;
      return layers_[index].forward({stream.clone(), {}}, pass, {}, Saving::kAll).sum();
    };
    for (const auto& [pass, stream] : streams) run(pass, stream, &watch);
    revise(index);
    for (auto& [pass, stream] : streams) stream = run(pass, stream, nullptr);
  }
}

Tensor Decoder::empty_stream(const data::Batch& batch) const {
  const int64_t tokens = TokenSplit(batch.size(), *mesh_).padded_size();
  return ops::empty({tokens / mesh_->context.size() / mesh_->tensor.size(),
                     spec_.stream_width() + spec_.predictors() * spec_.width},
                    at::TensorOptions(device()).dtype(at::kFloat));
}

void Decoder::backward(const Tensor& output, const Tensor& grad,
                       const ForwardOptions& options) const {
  ops::backward({output}, {grad});
  leave_unit(options.last_pass);
}

void Decoder::with_head(bool trains, const ForwardOptions& options,
                        const std::function<void()>& work) const {
  parameters_.for_units(&Shards::use, head_unit_);
  if (trains) parameters_.for_units(&Shards::open_gradient, head_unit_);
  work();
  parameters_.for_units(&Shards::drop, head_unit_);
  if (trains && !keeps_table())
    parameters_.for_units(&Shards::reduce, head_unit_, options.last_pass);
}

Tensor Decoder::logits(const Tensor& hidden, int64_t classes) const {
  Tensor logits = ops::empty({hidden.size(0), classes > 0 ? classes : head_->value.size(0)},
                             hidden.options().dtype(at::kFloat));
  with_head(false, {}, [&] { whole_head().logits_into(logits, hidden); });
  ops::cap_logits(logits, spec_.logit_cap);
  return logits;
}

uint64_t Decoder::fingerprint() const {
  Hash hash = settings_;
  for (const FlatGroup* group : parameters_.all()) group->add_values_to(hash);
  if (fake_quant_.active())
    hash.add(fake_quant_.bits).add(fake_quant_.group).add(fake_quant_.activations);
  return mesh_->world.exchange("taking a model's fingerprint", std::vector{hash.value()})[0].at(0);
}

KvCache Decoder::make_cache(int64_t slots, int64_t rows) const {
  // Zeroed, because a hidden slot is still multiplied by a weight of zero.
  const auto zeros = [&](int64_t count, int64_t width, at::ScalarType dtype) {
    return width > 0 ? ops::zeros({count, width}, at::TensorOptions(device()).dtype(dtype))
                     : Tensor();
  };
  KvCache cache;
  for (const LayerSpec& layer : spec_.layers) {
    cache.layers.push_back(zeros(slots, layer.attention.cache_width(), type()));
    cache.states.push_back(zeros(rows, layer.attention.state_size(), at::kFloat));
  }
  return cache;
}

void Decoder::rebalance(const ExpertLoad& load, const Tensor& step) const {
  for (int64_t index = 0; index < std::ssize(layers_); ++index) {
    if (const auto& experts = layers_[index].experts())
      experts->router().rebalance(load.counts()[index], step);
  }
}

}  // namespace burnish::nn
