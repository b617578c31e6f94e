#include "burnish/nn/layers/mtp.h"

#include <ATen/ops/cat.h>

namespace burnish::nn {

MtpLayer::MtpLayer(Parameters& parameters, const MtpSpec& spec, int64_t width)
    : embedding_norm_(parameters, spec.enorm, {width}),
      hidden_norm_(parameters, spec.hnorm, {width}),
      eh_proj_(parameters, spec.eh_proj, spec.final_hyper_connection ? width : 2 * width, {width}),
      final_norm_(parameters,
                  {.pre_norm = spec.final_norm, .hyper_connection = spec.final_hyper_connection},
                  width) {
  if (spec.final_hyper_connection)
    h_proj_.emplace(parameters, spec.h_proj, width, std::vector{width});
}

Residual MtpLayer::project_input(const Residual& before, const Tensor& hidden,
                                 const Tensor& embedded, const ForwardContext& ctx) const {
  const Tensor next = embedding_norm_.forward(embedded).to(ctx.dtype);
  if (!h_proj_)
    return {eh_proj_.forward(at::cat({next, hidden_norm_.forward(hidden)}, 1), ctx).to(at::kFloat),
            {}};
  const Tensor streams = hidden_norm_.forward(before.stream).to(ctx.dtype).view({-1, next.size(1)});
  const Tensor each =
      h_proj_->forward(streams, ctx).to(at::kFloat).unflatten(0, {next.size(0), -1});
  return {(each + eh_proj_.forward(next, ctx).unsqueeze(1)).flatten(1), {}};
}

}  // namespace burnish::nn
