#include "burnish/optim/optimizer.h"

#include <ATen/ops/cat.h>

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/ops/optim/adamw.h"
#include "burnish/ops/optim/quantized_moment.h"
#include "burnish/ops/runtime/gradient.h"

namespace burnish::optim {
namespace {

bool takes_muon(const nn::NamedTensor& tensor, const OptimizerOptions& options) {
  return options.kind == OptimizerOptions::kMuon && tensor.shape.size() == 2 &&
         !tensor.is_embedding && tensor.traits.lr_group != nn::ParamTraits::kEmbedding &&
         tensor.traits.stacked == 1 && !tensor.traits.is_frozen;
}

MomentBuffer::Format mean_form(bool is_coded) {
  return is_coded ? MomentBuffer::kQuantized : MomentBuffer::kFp32;
}

/// Writes a moment from start to end, in whole blocks however its tensors and pieces fall.
class Filler {
 public:
  explicit Filler(const MomentBuffer& moment) : moment_(moment) {}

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
  const MomentBuffer& moment_;
  int64_t written_ = 0;
  Tensor left_over_ = ops::empty({0}, at::kFloat);
};

}  // namespace

void require_supported_layout(const OptimizerOptions& options, const comm::ParallelDims& layout) {
  if (options.kind != OptimizerOptions::kMuon || (layout.tp == 1 && layout.zero_stage == 0)) return;
  comm::ParallelDims whole = layout;
  whole.tp = 1;
  whole.zero_stage = 0;
  layout.reject_layout("Muon needs each matrix whole on one rank", whole);
}

std::vector<nn::ShardSlice> Optimizer::ParamRange::pieces() const {
  std::vector<nn::ShardSlice> own;
  std::ranges::copy_if(group->placement().slices(), std::back_inserter(own),
                       [&](const nn::ShardSlice& piece) { return contains(piece.shard); });
  return own;
}

std::vector<Optimizer::ParamRange> Optimizer::param_ranges(nn::Parameters& parameters,
                                                           const OptimizerOptions& options) {
  require_supported_layout(options, parameters.mesh().dims);
  std::vector<ParamRange> all;
  for (nn::FlatBuffer* group : parameters.trainable()) {
    const bool matrices = !parameters.holds_vectors(group);
    for (const nn::ShardSlice& piece : group->placement().slices()) {
      const bool is_muon = takes_muon(group->local_tensors()[piece.tensor], options);
      const bool decays = matrices && !group->local_tensors()[piece.tensor].traits.is_frozen;
      const bool same_group = !all.empty() && all.back().group == group;
      const double pace =
          group == &parameters.adapter_vectors
              ? options.loraplus_lr_ratio
              : std::array{1.0, options.loraplus_lr_ratio, options.loraplus_embedding_lr_ratio}.at(
                    group->local_tensors()[piece.tensor].traits.lr_group);
      if (same_group && all.back().is_muon == is_muon && all.back().decays == decays &&
          all.back().lr_scale == pace)
        continue;
      const int64_t first = same_group ? piece.shard.local_offset : 0;
      if (same_group) all.back().size = first - all.back().first;
      all.push_back({group, first, group->zero().local_size() - first, decays, is_muon,
                     matrices && options.kind == OptimizerOptions::kAdamW8Bit, pace});
    }
  }
  return all;
}

Optimizer::Optimizer(nn::Parameters& parameters, const OptimizerOptions& options)
    : options_(options),
      gradients_(parameters, options.grad_dtype),
      groups_(parameters.trainable()) {
  const at::Device device = groups_.front()->grads().device();
  for (const ParamRange& stretch : param_ranges(parameters, options)) {
    Segment segment{stretch,
                    {stretch.size, mean_form(stretch.is_quantized), device, options.offload}};
    if (!stretch.is_muon) {
      segment.exp_avg_sq.emplace(
          stretch.size,
          stretch.is_quantized ? MomentBuffer::kQuantizedSquares : MomentBuffer::kFp32, device,
          options.offload);
    }
    segments_.push_back(std::move(segment));
  }
  non_finite_ = ops::zeros({1}, at::TensorOptions(device).dtype(at::kFloat));
}

Tensor Optimizer::step(int64_t number, double rate, const Tensor& fault, double loss_scale) {
  Tensor norm = ops::zeros({1}, non_finite_.options());
  for (const nn::FlatBuffer* group : groups_) {
    for (const Tensor& grads : group->gradients_for_norm()) ops::add_sum_of_squares(norm, grads);
  }
  const comm::Group& world = groups_.front()->mesh().world;
  Tensor any_fault = fault.defined() ? fault.reshape({1}) : ops::zeros({1}, norm.options());
  if (!world.is_single_rank()) {
    const Tensor both = at::cat({norm, any_fault});
    world.all_reduce(both);
    norm = both.narrow(0, 0, 1);
    any_fault = both.narrow(0, 1, 1);
  }
  norm.sqrt_().div_(loss_scale);
  // Zero times what is not finite is NaN.
  non_finite_.add_((norm + any_fault).mul(0));
  const double limit = options_.max_grad_norm;
  const Tensor grad_scale =
      (limit > 0 ? (limit / (norm + 1e-6)).clamp_max_(1).add_(non_finite_) : non_finite_ + 1)
          .div_(loss_scale);
  for (const Segment& segment : segments_) {
    if (segment.is_muon) {
      muon(segment, rate * segment.lr_scale, grad_scale);
    } else {
      adamw(segment, number, rate * segment.lr_scale, grad_scale);
    }
  }
  for (const nn::FlatBuffer* group : groups_)
    group->zero().all_gather_weights(group->weights().value);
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
      .bias_correction2_rsqrt = narrow(1 / std::sqrt(1 - std::pow(options_.beta2, number))),
      .eps = narrow(options_.eps)};
  const Tensor& grads = segment.group->grads();
  const bool narrow_grad = grads.scalar_type() != at::kFloat;
  const bool in_place =
      !narrow_grad && !segment.is_quantized && !options_.offload.is_off_device(grads.device());
  const nn::ZeroSharding& shards = segment.group->zero();
  const int64_t piece = in_place ? segment.size : ops::upcast_chunk_elements(grads.device());
  ops::StochasticRounding dither(Hash().add(number).add(segment.first).value());
  for (const nn::Shard& share : shards.shards(piece, {segment.first, segment.size})) {
    const int64_t first = share.local_offset - segment.first;
    const int64_t count = share.size;
    const Tensor grad = shards.grads_of(share);
    const ops::AdamWBuffers buffers{
        shards.weights_of(share, segment.group->weights()),
        narrow_grad ? ops::empty({count}, non_finite_.options()).copy_(grad) : grad,
        segment.exp_avg.read(first, count), segment.exp_avg_sq->read(first, count)};
    ops::adamw(buffers, step, grad_scale);
    segment.exp_avg.write(first, buffers.exp_avg, dither.next_seed());
    segment.exp_avg_sq->write(first, buffers.exp_avg_sq, dither.next_seed());
    if (narrow_grad) grad.zero_();
  }
}

void Optimizer::muon(const Segment& segment, double rate, const Tensor& grad_scale) const {
  const Tensor skip = grad_scale.isnan();
  const nn::ZeroSharding& shards = segment.group->zero();
  for (const nn::ShardSlice& piece : segment.pieces()) {
    const nn::NamedTensor& tensor = segment.group->local_tensors()[piece.tensor];
    const int64_t first = piece.shard.local_offset - segment.first;
    const Tensor grad = shards.grads_of(piece.shard);
    const ops::MasterWeight weight = shards.weights_of(piece.shard, segment.group->weights());
    const Tensor kept = segment.exp_avg.read(first, piece.shard.size);
    const Tensor momentum = kept.clone();
    const Tensor change =
        muon_step(momentum.view(tensor.shape),
                  (grad.to(at::kFloat) * grad_scale).view(tensor.shape), options_.muon);
    const Tensor before = weight.read();
    weight.write(before.where(
        skip, (before * (1 - rate * options_.weight_decay)).sub_(change.flatten(), rate)));
    segment.exp_avg.write(first, kept.where(skip, momentum));
    grad.zero_();
  }
}

void Optimizer::discard_step() {
  non_finite_.zero_();
  for (const nn::FlatBuffer* group : groups_) group->grads().zero_();
}

TensorState Optimizer::state_of(const nn::FlatBuffer& group, int64_t whole) const {
  const nn::NamedTensor& tensor = group.full_tensors()[whole];
  TensorState state{tensor.name, tensor.stored_shape()};
  const auto rows_of = [&](bool variance) -> store::RowReader {
    const nn::Placement::Read read = [this, &group, variance](const nn::Shard& share) {
      const Segment& segment = *std::ranges::find_if(segments_, [&](const Segment& own) {
        return own.group == &group && own.contains(share);
      });
      return (variance ? *segment.exp_avg_sq : segment.exp_avg)
          .read(share.local_offset - segment.first, share.size, true);
    };
    if (!group.mesh().is_single_process()) {
      return store::add_gathered(state.gathered, [&group, &tensor, whole, read](int64_t writer) {
        const Tensor all = group.placement().gather(whole, read, writer);
        return all.defined() && tensor.transposed ? all.t() : all;
      });
    }
    return [&tensor, read](int64_t first_row, int64_t rows) {
      const nn::Shard all{tensor.offset, tensor.offset, c10::multiply_integers(tensor.shape)};
      if (tensor.transposed) return read(all).view(tensor.shape).t().narrow(0, first_row, rows);
      const int64_t width = all.size / tensor.shape[0];
      std::vector<int64_t> shape = tensor.shape;
      shape[0] = rows;
      return read(all.narrow(first_row * width, rows * width)).view(shape);
    };
  };
  state.exp_avg = rows_of(false);
  if (!takes_muon(tensor, options_)) state.exp_avg_sq = rows_of(true);
  return state;
}

std::vector<TensorState> Optimizer::state() const {
  std::vector<TensorState> all;
  for (const nn::FlatBuffer* group : groups_) {
    for (int64_t whole = 0; whole < std::ssize(group->full_tensors()); ++whole)
      all.push_back(state_of(*group, whole));
  }
  return all;
}

void Optimizer::restore(const std::function<void(const TensorState&, const RowSink&)>& read) {
  for (const Segment& segment : segments_) {
    Filler mean(segment.exp_avg);
    std::optional<Filler> variance(segment.exp_avg_sq);
    for (const nn::ShardSlice& piece : segment.pieces()) {
      TensorState state = state_of(*segment.group, piece.region.full_index);
      const bool transposed = segment.group->local_tensors()[piece.tensor].transposed;
      state.local_rows = transposed ? comm::Range{0, state.shape[0]} : piece.region.rows();
      int64_t row = state.local_rows.first;
      const RowSink add = [&](const MomentRows& rows) {
        const auto [values, skipped] = piece.region.slice_of(rows.exp_avg, row);
        const int64_t offset = piece.shard.local_offset - segment.first + skipped;
        mean.add(offset, values);
        if (variance) variance->add(offset, piece.region.slice_of(rows.exp_avg_sq, row).first);
        row += rows.exp_avg.size(0);
      };
      if (!transposed) {
        read(state, add);
        continue;
      }
      Tensors means;
      Tensors variances;
      read(state, [&](const MomentRows& rows) {
        means.push_back(rows.exp_avg);
        variances.push_back(rows.exp_avg_sq);
      });
      add({at::cat(means).t(), variance ? at::cat(variances).t() : Tensor()});
    }
    mean.finish(segment.size);
    if (variance) variance->finish(segment.size);
  }
}

}  // namespace burnish::optim
