#include "burnish/optim/optimizer.h"

#include <ATen/ops/cat.h>

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/ops/adamw.h"
#include "burnish/ops/gradient.h"
#include "burnish/ops/moment_codes.h"

namespace burnish::optim {
namespace {

bool takes_muon(const nn::NamedTensor& tensor, const OptimizerOptions& options) {
  return options.kind == OptimizerOptions::kMuon && tensor.shape.size() == 2 && !tensor.is_table &&
         tensor.traits.pace != nn::Traits::kEmbedding && tensor.traits.stacked == 1 &&
         !tensor.traits.is_fixed;
}

Moment::Form mean_form(bool is_coded) { return is_coded ? Moment::kCodes : Moment::kFloats; }

/// Writes a moment from start to end, in whole blocks however its tensors and pieces fall.
class Filler {
 public:
  explicit Filler(const Moment& moment) : moment_(moment) {}

  /// Leaves zeros in any gap before `offset`.
  void add(int64_t offset, const Tensor& values) {
    const int64_t gap = offset - written_ - left_over_.numel();
    const Tensor all = at::cat({left_over_, ops::zeros({gap}, at::kFloat), values.flatten()});
    const int64_t whole = all.numel() / ops::kMomentBlock * ops::kMomentBlock;
    if (whole > 0) moment_.write(written_, all.slice(0, 0, whole));
    written_ += whole;
    left_over_ = all.slice(0, whole).clone();
  }

  void finish(int64_t size) { add(size, ops::empty({0}, at::kFloat)); }

 private:
  const Moment& moment_;
  int64_t written_ = 0;
  Tensor left_over_ = ops::empty({0}, at::kFloat);
};

}  // namespace

void require_layout(const OptimizerOptions& options, const comm::Layout& layout) {
  if (options.kind != OptimizerOptions::kMuon || (layout.tensor == 1 && layout.zero_stage == 0))
    return;
  comm::Layout whole = layout;
  whole.tensor = 1;
  whole.zero_stage = 0;
  layout.refuse("Muon needs each matrix whole on one rank", whole);
}

std::vector<nn::Piece> Optimizer::Stretch::pieces() const {
  std::vector<nn::Piece> own;
  std::ranges::copy_if(group->placement().pieces(), std::back_inserter(own),
                       [&](const nn::Piece& piece) { return has(piece.share); });
  return own;
}

std::vector<Optimizer::Stretch> Optimizer::stretches(nn::Parameters& parameters,
                                                     const OptimizerOptions& options) {
  require_layout(options, parameters.mesh().layout);
  std::vector<Stretch> all;
  for (nn::FlatGroup* group : parameters.trainable()) {
    const bool matrices = !parameters.holds_vectors(group);
    for (const nn::Piece& piece : group->placement().pieces()) {
      const bool is_muon = takes_muon(group->tensors()[piece.tensor], options);
      const bool decays = matrices && !group->tensors()[piece.tensor].traits.is_fixed;
      const bool same_group = !all.empty() && all.back().group == group;
      const double pace = group == &parameters.adapter_vectors
                              ? options.quick_ratio
                              : std::array{1.0, options.quick_ratio, options.embedding_ratio}.at(
                                    group->tensors()[piece.tensor].traits.pace);
      if (same_group && all.back().is_muon == is_muon && all.back().decays == decays &&
          all.back().pace == pace)
        continue;
      const int64_t first = same_group ? piece.share.own : 0;
      if (same_group) all.back().size = first - all.back().first;
      all.push_back({group, first, group->shards().own_size() - first, decays, is_muon,
                     matrices && options.kind == OptimizerOptions::kAdamW8Bit, pace});
    }
  }
  return all;
}

Optimizer::Optimizer(nn::Parameters& parameters, const OptimizerOptions& options)
    : options_(options),
      gradients_(parameters, options.grad_type),
      groups_(parameters.trainable()) {
  const at::Device device = groups_.front()->grads().device();
  for (const Stretch& stretch : stretches(parameters, options)) {
    Segment segment{stretch, {stretch.size, mean_form(stretch.is_coded), device, options.offload}};
    if (!stretch.is_muon) {
      segment.variance.emplace(stretch.size,
                               stretch.is_coded ? Moment::kCodesOfSquares : Moment::kFloats, device,
                               options.offload);
    }
    segments_.push_back(std::move(segment));
  }
  fault_ = ops::zeros({1}, at::TensorOptions(device).dtype(at::kFloat));
}

Tensor Optimizer::step(int64_t number, double rate, const Tensor& fault, double loss_scale) {
  Tensor norm = ops::zeros({1}, fault_.options());
  for (const nn::FlatGroup* group : groups_) {
    for (const Tensor& grads : group->counted_gradients()) ops::add_sum_of_squares(norm, grads);
  }
  const comm::Group& world = groups_.front()->mesh().world;
  Tensor any_fault = fault.defined() ? fault.reshape({1}) : ops::zeros({1}, norm.options());
  if (!world.alone()) {
    const Tensor both = at::cat({norm, any_fault});
    world.all_reduce(both);
    norm = both.narrow(0, 0, 1);
    any_fault = both.narrow(0, 1, 1);
  }
  norm.sqrt_().div_(loss_scale);
  // Zero times what is not finite is NaN.
  fault_.add_((norm + any_fault).mul(0));
  const double limit = options_.max_grad_norm;
  const Tensor grad_scale =
      (limit > 0 ? (limit / (norm + 1e-6)).clamp_max_(1).add_(fault_) : fault_ + 1)
          .div_(loss_scale);
  for (const Segment& segment : segments_) {
    if (segment.is_muon) {
      muon(segment, rate * segment.pace, grad_scale);
    } else {
      adamw(segment, number, rate * segment.pace, grad_scale);
    }
  }
  for (const nn::FlatGroup* group : groups_) group->shards().publish(group->weights().value);
  return norm;
}

void Optimizer::adamw(const Segment& segment, int64_t number, double rate,
                      const Tensor& grad_scale) const {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const ops::AdamWStep step{
      .decay = narrow(segment.decays ? 1 - rate * options_.weight_decay : 1),
      .beta1 = narrow(options_.beta1),
      .beta2 = narrow(options_.beta2),
      .one_minus_beta1 = narrow(1 - options_.beta1),
      .one_minus_beta2 = narrow(1 - options_.beta2),
      .step_size = narrow(rate / (1 - std::pow(options_.beta1, number))),
      .root_correction = narrow(1 / std::sqrt(1 - std::pow(options_.beta2, number))),
      .eps = narrow(options_.eps)};
  const Tensor& grads = segment.group->grads();
  const bool narrow_grad = grads.scalar_type() != at::kFloat;
  const bool in_place =
      !narrow_grad && !segment.is_coded && !options_.offload.leaves(grads.device());
  const nn::Shards& shards = segment.group->shards();
  const int64_t piece = in_place ? segment.size : ops::piece_elements(grads.device());
  ops::Dither dither(Hash().add(number).add(segment.first).value());
  for (const nn::Share& share : shards.shares(piece, {segment.first, segment.size})) {
    const int64_t first = share.own - segment.first;
    const int64_t count = share.size;
    const Tensor grad = shards.grads_of(share);
    const ops::AdamWBuffers buffers{
        shards.weights_of(share, segment.group->weights()),
        narrow_grad ? ops::empty({count}, fault_.options()).copy_(grad) : grad,
        segment.mean.read(first, count), segment.variance->read(first, count)};
    ops::adamw(buffers, step, grad_scale);
    segment.mean.write(first, buffers.mean, dither.next());
    segment.variance->write(first, buffers.variance, dither.next());
    if (narrow_grad) grad.zero_();
  }
}

void Optimizer::muon(const Segment& segment, double rate, const Tensor& grad_scale) const {
  const Tensor skip = grad_scale.isnan();
  const nn::Shards& shards = segment.group->shards();
  for (const nn::Piece& piece : segment.pieces()) {
    const nn::NamedTensor& tensor = segment.group->tensors()[piece.tensor];
    const int64_t first = piece.share.own - segment.first;
    const Tensor grad = shards.grads_of(piece.share);
    const ops::MasterWeight weight = shards.weights_of(piece.share, segment.group->weights());
    const Tensor kept = segment.mean.read(first, piece.share.size);
    const Tensor momentum = kept.clone();
    const Tensor change =
        muon_step(momentum.view(tensor.shape),
                  (grad.to(at::kFloat) * grad_scale).view(tensor.shape), options_.muon);
    const Tensor before = weight.read();
    weight.write(before.where(
        skip, (before * (1 - rate * options_.weight_decay)).sub_(change.flatten(), rate)));
    segment.mean.write(first, kept.where(skip, momentum));
    grad.zero_();
  }
}

void Optimizer::discard() {
  fault_.zero_();
  for (const nn::FlatGroup* group : groups_) group->grads().zero_();
}

TensorState Optimizer::state_of(const nn::FlatGroup& group, int64_t whole) const {
  const nn::NamedTensor& tensor = group.wholes()[whole];
  TensorState state{tensor.name, tensor.stored_shape()};
  const auto rows_of = [&](bool variance) -> store::Rows {
    const nn::Placement::Read read = [this, &group, variance](const nn::Share& share) {
      const Segment& segment = *std::ranges::find_if(
          segments_, [&](const Segment& own) { return own.group == &group && own.has(share); });
      return (variance ? *segment.variance : segment.mean)
          .read(share.own - segment.first, share.size, true);
    };
    if (!group.mesh().alone()) {
      return store::add_parcel(state.parcels, [&group, &tensor, whole, read](int64_t writer) {
        const Tensor all = group.placement().gather(whole, read, writer);
        return all.defined() && tensor.transposed ? all.t() : all;
      });
    }
    return [&tensor, read](int64_t first_row, int64_t rows) {
      const nn::Share all{tensor.offset, tensor.offset, c10::multiply_integers(tensor.shape)};
      if (tensor.transposed) return read(all).view(tensor.shape).t().narrow(0, first_row, rows);
      const int64_t width = all.size / tensor.shape[0];
      std::vector<int64_t> shape = tensor.shape;
      shape[0] = rows;
      return read(all.narrow(first_row * width, rows * width)).view(shape);
    };
  };
  state.mean = rows_of(false);
  if (!takes_muon(tensor, options_)) state.variance = rows_of(true);
  return state;
}

std::vector<TensorState> Optimizer::state() const {
  std::vector<TensorState> all;
  for (const nn::FlatGroup* group : groups_) {
    for (int64_t whole = 0; whole < std::ssize(group->wholes()); ++whole)
      all.push_back(state_of(*group, whole));
  }
  return all;
}

void Optimizer::restore(const std::function<void(const TensorState&, const Take&)>& read) {
  for (const Segment& segment : segments_) {
    Filler mean(segment.mean);
    std::optional<Filler> variance(segment.variance);
    for (const nn::Piece& piece : segment.pieces()) {
      TensorState state = state_of(*segment.group, piece.region.whole);
      const bool transposed = segment.group->tensors()[piece.tensor].transposed;
      state.wanted = transposed ? comm::Range{0, state.shape[0]} : piece.region.rows();
      int64_t row = state.wanted.first;
      const Take add = [&](const MomentRows& rows) {
        const auto [values, skipped] = piece.region.pick(rows.mean, row);
        const int64_t offset = piece.share.own - segment.first + skipped;
        mean.add(offset, values);
        if (variance) variance->add(offset, piece.region.pick(rows.variance, row).first);
        row += rows.mean.size(0);
      };
      if (!transposed) {
        read(state, add);
        continue;
      }
      Tensors means;
      Tensors variances;
      read(state, [&](const MomentRows& rows) {
        means.push_back(rows.mean);
        variances.push_back(rows.variance);
      });
      add({at::cat(means).t(), variance ? at::cat(variances).t() : Tensor()});
    }
    mean.finish(segment.size);
    if (variance) variance->finish(segment.size);
  }
}

}  // namespace burnish::optim
