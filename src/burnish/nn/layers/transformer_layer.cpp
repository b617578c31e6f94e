#include "burnish/nn/layers/transformer_layer.h"

#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

TransformerLayer::TransformerLayer(Parameters& parameters, const LayerSpec& spec, int64_t width,
                                   int64_t index)
    : index_(index),
      residual_dropout_(spec.residual_dropout),
      parallel_residual_(spec.parallel_residual),
      mixer_branch_(parameters, spec.attention_branch, width),
      mixer_(Mixer::make(parameters, spec.attention, width, index)),
      o_proj_(parameters, spec.attention.o_proj, spec.attention.output_size(), {width},
              Sharding::kRowParallel),
      feed_forward_branch_(parameters, spec.mlp_branch, width),
      feed_forward_(parameters, spec, width, index) {
  mixer_->declare_last(parameters);
}

Tensor TransformerLayer::run_feed_forward(const Tensor& x, const ForwardContext& ctx,
                                          RecomputePolicy saving) const {
  if (saving == RecomputePolicy::kNone && c10::GradMode::is_enabled())
    return feed_forward_.forward(x, ctx, true);
  const auto tile = [this, ctx](const Tensor& rows, int64_t first, bool value_wanted) {
    const ForwardContext own =
        ctx.select_tokens([&](const Tensor& all) { return all.narrow(0, first, rows.size(0)); });
    return feed_forward_.forward(rows, own, value_wanted);
  };
  return ops::recompute_in_tiles(
      x, ctx.mlp_tile_tokens, tile,
      saving != RecomputePolicy::kReplay || feed_forward_branch_.saves_block_output());
}

Residual TransformerLayer::forward(const Residual& in, const ForwardContext& ctx,
                                   const Tensor& kept_rows, RecomputePolicy saving) const {
  const ResidualBranch::Input entered = mixer_branch_.pre_block(in, ctx.dtype);
  const Tensor x = all_gather_tokens(entered.hidden, ctx.tensor_group);
  const auto kept = [&](const Tensor& all) {
    return kept_rows.defined() && all.defined() ? all.index_select(0, kept_rows) : all;
  };
  const ForwardContext rest = ctx.select_tokens(kept);
  const auto leave = [&](const ResidualBranch& branch, const Tensor& out, std::string_view place) {
    return ops::dropout(branch.post_block(reduce_scatter_tokens(out, ctx.tensor_group)),
                        rest.residual_dropout(residual_dropout_, dropout_site(index_, place)));
  };
  const Tensor mixed = o_proj_.forward(kept(mixer_->forward(x, ctx)), rest);
  const Residual middle = ResidualBranch::add_to_stream(
      {kept(entered.stream), {}, kept(entered.write_weights), kept(entered.stream_mixing)},
      leave(mixer_branch_, mixed, "attention out"));
  if (parallel_residual_)
    return {middle.sum(),
            leave(feed_forward_branch_, run_feed_forward(kept(x), rest, saving), "mlp out")};
  const ResidualBranch::Input next = feed_forward_branch_.pre_block(middle, ctx.dtype);
  const Tensor fed =
      run_feed_forward(all_gather_tokens(next.hidden, ctx.tensor_group), rest, saving);
  return ResidualBranch::add_to_stream(next, leave(feed_forward_branch_, fed, "mlp out"));
}

Residual TransformerLayer::forward_checkpointed(const Residual& in,
                                                std::shared_ptr<const ForwardContext> ctx) const {
  const auto run = [this, ctx = std::move(ctx)](const Tensors& inputs) {
    const RecomputePolicy saving =
        c10::GradMode::is_enabled() ? RecomputePolicy::kReplay : RecomputePolicy::kNone;
    return forward({inputs[0], {}}, *ctx, {}, saving).to_list();
  };
  return Residual::from_list(ops::recompute({in.sum()}, run));
}

std::vector<Adaptable*> TransformerLayer::adaptables() {
  std::vector<Adaptable*> all = mixer_->adaptables();
  all.push_back(&o_proj_);
  std::ranges::copy(feed_forward_.adaptables(), std::back_inserter(all));
  return all;
}

}  // namespace burnish::nn
