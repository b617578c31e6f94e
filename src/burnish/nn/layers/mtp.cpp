#include "burnish/nn/layers/mtp.h"

#include <ATen/ops/cat.h>

namespace burnish::nn {

MtpLayer::MtpLayer(Parameters& parameters, const MtpSpec& spec, int64_t hidden_size)
    : embedding_norm_(parameters, spec.enorm, {hidden_size}),
      hidden_norm_(parameters, spec.hnorm, {hidden_size}),
      eh_proj_(parameters, spec.eh_proj,
               spec.final_hyper_connection ? hidden_size : 2 * hidden_size, {hidden_size}),
      final_norm_(parameters,
                  {.pre_norm = spec.final_norm, .hyper_connection = spec.final_hyper_connection},
                  hidden_size) {
  if (spec.final_hyper_connection)
    h_proj_.emplace(parameters, spec.h_proj, hidden_size, std::vector{hidden_size});
}

double MtpLayer::saved_bytes(const DecoderSpec& model, double element_bytes,
                             const comm::ParallelDims& dims) {
  // The fp32 embedding, both in the pipeline's activation and as its norm's input, and the inputs
  // of the other norm and the projection.
  const double inputs = (8 + 3 * element_bytes) * model.hidden_size;
  // The stream that the previous depth's final norm saves, and its upcast or projected copy.
  const double stream = (4 + element_bytes) * model.residual_size();
  // One more row for the LM head, and its gradient.
  return (inputs + stream) / dims.tp + 2 * element_bytes * model.hidden_size;
}

Residual MtpLayer::project_input(const Residual& previous, const Tensor& hidden,
                                 const Tensor& embedded, const ForwardContext& ctx) const {
  const Tensor next = embedding_norm_.forward(embedded).to(ctx.dtype);
  if (!h_proj_)
    return {eh_proj_.forward(at::cat({next, hidden_norm_.forward(hidden)}, 1), ctx).to(at::kFloat),
            {}};
  const Tensor streams =
      hidden_norm_.forward(previous.stream).to(ctx.dtype).view({-1, next.size(1)});
  const Tensor projected =
      h_proj_->forward(streams, ctx).to(at::kFloat).unflatten(0, {next.size(0), -1});
  return {(projected + eh_proj_.forward(next, ctx).unsqueeze(1)).flatten(1), {}};
}

}  // namespace burnish::nn
