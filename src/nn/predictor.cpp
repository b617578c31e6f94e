#include "burnish/nn/predictor.h"

#include <ATen/ops/cat.h>

namespace burnish::nn {

Predictor::Predictor(Parameters& parameters, const PredictorSpec& spec, int64_t width)
    : embedding_norm_(parameters, spec.embedding_norm, {width}),
      hidden_norm_(parameters, spec.hidden_norm, {width}),
      join_(parameters, spec.join, spec.final_hyper ? width : 2 * width, {width}),
      exit_(parameters, {.before = spec.final_norm, .hyper = spec.final_hyper}, width) {
  if (spec.final_hyper)
    each_stream_.emplace(parameters, spec.each_stream, width, std::vector{width});
}

Residual Predictor::enter(const Residual& before, const Tensor& hidden, const Tensor& embedded,
                          const Pass& pass) const {
  const Tensor next = embedding_norm_.forward(embedded).to(pass.type);
  if (!each_stream_)
    return {join_.forward(at::cat({next, hidden_norm_.forward(hidden)}, 1), pass).to(at::kFloat),
            {}};
  const Tensor streams = hidden_norm_.forward(before.stream).to(pass.type).view({-1, next.size(1)});
  const Tensor each =
      each_stream_->forward(streams, pass).to(at::kFloat).unflatten(0, {next.size(0), -1});
  return {(each + join_.forward(next, pass).unsqueeze(1)).flatten(1), {}};
}

}  // namespace burnish::nn
