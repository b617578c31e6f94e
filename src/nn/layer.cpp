#include "burnish/nn/layer.h"

#include "burnish/nn/token_split.h"
#include "burnish/ops/autograd.h"

namespace burnish::nn {

Layer::Layer(Parameters& parameters, const LayerSpec& spec, int64_t width, int64_t index)
    : index_(index),
      residual_dropout_(spec.residual_dropout),
      parallel_(spec.parallel),
      mixer_branch_(parameters, spec.attention_branch, width),
      mixer_(Mixer::make(parameters, spec.attention, width, index)),
      mixer_out_(parameters, spec.attention.out, spec.attention.mixed_width(), {width},
                 Cut::kColumns),
      feed_branch_(parameters, spec.mlp_branch, width),
      feed_(parameters, spec, width, index) {
  mixer_->declare_last(parameters);
}

Tensor Layer::feed(const Tensor& x, const Pass& pass, Saving saving) const {
  if (saving == Saving::kAll && c10::GradMode::is_enabled()) return feed_.forward(x, pass, true);
  const auto tile = [this, pass](const Tensor& rows, int64_t first, bool value_wanted) {
    const Pass own =
        pass.for_rows([&](const Tensor& all) { return all.narrow(0, first, rows.size(0)); });
    return feed_.forward(rows, own, value_wanted);
  };
  return ops::recompute_in_tiles(x, pass.tile_tokens, tile,
                                 saving != Saving::kReplay || feed_branch_.reads_output());
}

Residual Layer::forward(const Residual& in, const Pass& pass, const Tensor& kept_rows,
                        Saving saving) const {
  const Branch::Entered entered = mixer_branch_.enter(in, pass.type);
  const Tensor x = gather_tokens(entered.input, pass.tensor);
  const auto kept = [&](const Tensor& all) {
    return kept_rows.defined() && all.defined() ? all.index_select(0, kept_rows) : all;
  };
  const Pass rest = pass.for_rows(kept);
  const auto leave = [&](const Branch& branch, const Tensor& out, std::string_view place) {
    return ops::dropout(branch.leave(sum_and_scatter_tokens(out, pass.tensor)),
                        rest.stream_dropout(residual_dropout_, site_of(index_, place)));
  };
  const Tensor mixed = mixer_out_.forward(kept(mixer_->mix(x, pass)), rest);
  const Residual middle =
      Branch::join({kept(entered.stream), {}, kept(entered.shares), kept(entered.mixing)},
                   leave(mixer_branch_, mixed, "attention out"));
  if (parallel_) return {middle.sum(), leave(feed_branch_, feed(kept(x), rest, saving), "mlp out")};
  const Branch::Entered next = feed_branch_.enter(middle, pass.type);
  const Tensor fed = feed(gather_tokens(next.input, pass.tensor), rest, saving);
  return Branch::join(next, leave(feed_branch_, fed, "mlp out"));
}

Residual Layer::forward_recomputed(const Residual& in, std::shared_ptr<const Pass> pass) const {
  const auto run = [this, pass = std::move(pass)](const Tensors& inputs) {
    const Saving saving = c10::GradMode::is_enabled() ? Saving::kReplay : Saving::kAll;
    return forward({inputs[0], {}}, *pass, {}, saving).list();
  };
  return Residual::of(ops::recompute({in.sum()}, run));
}

std::vector<Adaptable*> Layer::adaptables() {
  std::vector<Adaptable*> all = mixer_->adaptables();
  all.push_back(&mixer_out_);
  std::ranges::copy(feed_.adaptables(), std::back_inserter(all));
  return all;
}

}  // namespace burnish::nn
