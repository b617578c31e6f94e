#include "burnish/nn/branch.h"

#include "burnish/ops/autograd.h"
#include "burnish/ops/streams.h"

namespace burnish::nn {
namespace {

/// The shares to read by, and unless it only reads, those to write by and the mixing matrix.
Tensors hyper_weights(const HyperSpec& spec, const Tensor& projected, const Tensor& offsets,
                      const Tensor& gains) {
  const int64_t count = spec.streams;
  // Tokens lie last, where they fill whole vectors.
  const Tensor rows = projected.t().contiguous();
  const auto part = [&](int64_t which, int64_t size) {
    return rows.narrow(0, which * count, size) * gains[which] +
           offsets.narrow(0, which * count, size).unsqueeze(1);
  };
  const Tensor read = (part(0, count).sigmoid() + spec.eps).t();
  if (spec.rounds == 0) return {read};
  Tensor matrix = part(2, count * count).unflatten(0, {count, count}).softmax(1) + spec.eps;
  for (int64_t half = 0; half < 2 * spec.rounds - 1; ++half)
    matrix = matrix / (matrix.sum(half % 2, true) + spec.eps);
  return {read, (part(1, count).sigmoid() * 2).t(), matrix.permute({2, 1, 0})};
}

}  // namespace

Tensor Residual::sum() const {
  return delta.defined() ? ops::add_into_wider(stream, delta) : stream;
}

Branch::Branch(Parameters& parameters, const BranchSpec& spec, int64_t width)
    : scale_(spec.scale), restart_(spec.restart), hyper_(spec.hyper) {
  if (spec.before) before_.emplace(parameters, *spec.before, std::vector{width});
  if (spec.after) after_.emplace(parameters, *spec.after, std::vector{width});
  if (!hyper_) return;
  const auto declare = [&](const char* name, Traits::Start start, std::vector<int64_t> shape) {
    const int64_t size = c10::multiply_integers(shape);
    return parameters.vectors.add(
        {{hyper_->name + name,
          size,
          {},
          {.start = start, .file_shape = std::move(shape), .saved_as = at::kFloat}}});
  };
  const int64_t count = hyper_->streams;
  const bool writes = hyper_->rounds > 0;
  const int64_t outputs = writes ? count * (count + 2) : count;
  projection_ = declare("fn", Traits::kRandom, {outputs, count * width});
  offsets_ = declare("base", Traits::kZero, {outputs});
  gains_ = declare("scale", Traits::kOne, {writes ? 3 : 1});
}

Branch::Entered Branch::enter(const Residual& in, at::ScalarType type) const {
  if (hyper_) return enter_streams(in.stream, type);
  if (before_ && !restart_) {
    const auto [sum, y] =
        ops::add_norm(in.stream, in.delta, before_->weights(in.stream.device()), type);
    return {sum, y};
  }
  const Tensor wide = before_ ? before_->forward(in.sum()) : in.sum();
  return {restart_ ? wide * *restart_ : wide, wide.to(type)};
}

Branch::Entered Branch::enter_streams(const Tensor& streams, at::ScalarType type) const {
  const ops::FromStreams projected = ops::project_streams(streams, *projection_, hyper_->norm_eps);
  Tensors weights = ops::recompute(
      {projected.values, ops::leaf(*offsets_), ops::leaf(*gains_)},
      [spec = *hyper_](const Tensors& in) { return hyper_weights(spec, in[0], in[1], in[2]); });
  weights.resize(3);
  const ops::FromStreams read = ops::read_streams(projected.streams, weights[0]);
  return {read.streams, ops::add_norm(read.values, {}, before_->weights(streams.device()), type).y,
          weights[1], weights[2]};
}

Tensor Branch::leave(const Tensor& out) const {
  const Tensor normed = after_ ? after_->forward(out) : out;
  return scale_ != 1 ? normed * scale_ : normed;
}

Residual Branch::join(const Entered& entered, const Tensor& delta) {
  if (!entered.mixing.defined()) return {entered.stream, delta};
  return {ops::write_streams(entered.stream, entered.mixing, entered.shares, delta), {}};
}

}  // namespace burnish::nn
