#include <ATen/ops/cat.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/nn/parameters.h"

namespace burnish::nn {
namespace {

constexpr int64_t kConversionPiece = int64_t{1} << 20;

int64_t aligned(int64_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

/// Sums tensors over a group in one message.
void sum_together(const Tensors& tensors, const std::function<void(const Tensor&)>& sum) {
  if (tensors.empty()) return;
  const Tensor all = at::cat(tensors).to(at::kFloat);
  sum(all);
  int64_t first = 0;
  for (const Tensor& tensor : tensors) {
    tensor.copy_(all.narrow(0, first, tensor.numel()));
    first += tensor.numel();
  }
}

}  // namespace

std::vector<comm::Range> Part::rows_on(const comm::Group& tensor) const {
  if (blocks.empty() || tensor.alone()) return {tensor.range_of(rows)};
  std::vector<comm::Range> ranges;
  int64_t first = 0;
  for (const int64_t block : blocks) {
    ranges.push_back({first + tensor.range_of(block).first, tensor.range_of(block).size});
    first += block;
  }
  return ranges;
}

void require_countable(const std::vector<Part>& parts, int64_t columns, int64_t before) {
  // Far more than any machine holds, and few enough that no count of their bytes overflows.
  constexpr double kMost = 1e15;
  const int64_t width = std::max<int64_t>(columns, 1);
  auto count = static_cast<double>(before);
  for (const Part& part : parts) {
    count += static_cast<double>(part.rows) * static_cast<double>(width);
    require(count <= kMost,
            "With {}, of {} by {}, there would be more than 10^15 weights. Correct the sizes in "
            "the model's config, or the adapter's rank.",
            part.name, part.rows, width);
  }
}

comm::Range own_experts(int64_t total, const comm::Group& experts, const comm::Group& tensor,
                        std::optional<int64_t> peer) {
  return comm::Range::of(total, peer.value_or(experts.rank()) * tensor.size() + tensor.rank(),
                         experts.size() * tensor.size());
}

FlatGroup::FlatGroup(comm::MeshPtr mesh, int64_t most_zero_stage, bool of_experts)
    : mesh_(std::move(mesh)),
      shards_(std::make_unique<Shards>(mesh_, most_zero_stage,
                                       of_experts ? mesh_->expert_replicas : mesh_->replicas)) {}

const ops::Weight* FlatGroup::add(const std::vector<Part>& parts, int64_t columns, bool transposed,
                                  Cut cut) {
  const auto shape_of = [&](int64_t rows, int64_t width) {
    return columns > 0 ? std::vector{rows, width} : std::vector{rows};
  };
  require_countable(parts, columns, whole_size_);
  const comm::Group uncut;
  const comm::Group& by_rows = cut == Cut::kRows ? mesh_->tensor : uncut;
  const comm::Group& by_columns = cut == Cut::kColumns ? mesh_->tensor : uncut;
  const int64_t whole_width = std::max<int64_t>(columns, 1);
  const comm::Range width = by_columns.range_of(whole_width);
  const bool held = holding_ != Holding::kElsewhere;
  int64_t all_rows = 0;
  for (const Part& part : parts) all_rows += part.rows;
  const comm::Range dealt = own_experts(all_rows, mesh_->experts, mesh_->tensor);
  int64_t whole_rows = 0;
  int64_t rows = 0;
  int64_t most_rows = cut == Cut::kExperts ? dealt.size : 0;
  Declaration& declared =
      declarations_.emplace_back(parts, columns, transposed, cut, holding_, shards_->units());
  for (Part& part : declared.parts) {
    Traits& traits = part.traits;
    traits.is_fixed = traits.is_fixed || fixed_;
    wholes_.push_back({.name = part.name,
                       .offset = whole_size_ + whole_rows * whole_width,
                       .shape = shape_of(part.rows, whole_width),
                       .transposed = transposed,
                       .traits = traits});
    std::vector<comm::Range> ranges = part.rows_on(by_rows);
    if (cut == Cut::kExperts) {
      ranges = {ranges[0].within({dealt.first - whole_rows, dealt.size})};
      if (ranges[0].size == 0) ranges.clear();
    } else {
      for (const int64_t block : part.blocks.empty() ? std::vector{part.rows} : part.blocks)
        most_rows += (block + by_rows.size() - 1) / by_rows.size();
    }
    whole_rows += part.rows;
    for (const comm::Range& own : held ? ranges : std::vector<comm::Range>()) {
      tensors_.push_back({part.name, size_ + rows * width.size, shape_of(own.size, width.size),
                          transposed, false, std::ssize(wholes_) - 1, own.first, width.first,
                          cut == Cut::kNone, holding_, traits});
      rows += own.size;
    }
  }
  whole_size_ += aligned(whole_rows * whole_width);
  static const ops::Weight kAbsent;
  if (!held) return &kAbsent;
  declared.own =
      &parameters_.emplace_back(NamedTensor{.offset = size_, .shape = shape_of(rows, width.size)},
                                ops::Weight{}, shards_->units());
  // Room for the largest cut, so that the tensor ranks' buffers are laid out alike.
  size_ += aligned(most_rows * ((whole_width + by_columns.size() - 1) / by_columns.size()));
  return &parameters_.back().weight;
}

const ops::Weight* FlatGroup::add_table(const std::string& name, int64_t rows, int64_t columns,
                                        Cut cut) {
  const ops::Weight* weight = add({{name, rows}}, columns, false, cut);
  wholes_.back().is_table = true;
  if (holding_ != Holding::kElsewhere) tensors_.back().is_table = true;
  return weight;
}

void FlatGroup::stand_in_for(FlatGroup& from, const std::map<std::string, std::string>& names) {
  for (Declaration original : from.declarations_) {
    if (std::ranges::none_of(original.parts,
                             [&](const Part& part) { return names.contains(part.name); }))
      continue;
    for (Part& part : original.parts) {
      part.traits.is_idle = part.traits.is_fixed = !names.contains(part.name);
      part.name = part.traits.is_idle ? kIdlePrefix + part.name : names.at(part.name);
    }
    declare_as(original.holding);
    add(original.parts, original.columns, original.transposed, original.cut);
    if (original.own != nullptr)
      parameters_.back().shown_in = std::exchange(original.own->shown_in, nullptr);
  }
}

std::vector<std::vector<std::string>> FlatGroup::parameter_names() const {
  std::vector<std::vector<std::string>> all;
  for (const Declaration& declared : declarations_) {
    if (declared.parts[0].traits.is_fixed) continue;
    std::ranges::transform(declared.parts, std::back_inserter(all.emplace_back()), &Part::name);
  }
  return all;
}

std::vector<FlatGroup::Outline> FlatGroup::outlines() const {
  std::vector<Outline> all;
  for (const Declaration& own : declarations_) {
    all.push_back({own.unit, 0, own.columns, own.parts[0].traits.stacked, own.cut});
    for (const Part& part : own.parts) all.back().rows += part.rows;
  }
  return all;
}

int64_t FlatGroup::end_unit() {
  size_ = shards_->end_unit(size_);
  return shards_->units() - 1;
}

void FlatGroup::allocate(at::ScalarType type, at::Device device, bool exact) {
  if (shards_->units() == 0) end_unit();
  shards_->lay_out(device);
  placement_ = Placement(mesh_, wholes_, tensors_, shards_->shares());
  weights_ = zeros(at::TensorOptions(device).dtype(type), exact);
  point_at_buffers();
}

ops::MasterWeight FlatGroup::zeros(const at::TensorOptions& options, bool exact) const {
  ops::MasterWeight weights{ops::zeros({shards_->values_size()}, options), {}};
  if (exact) make_exact(weights);
  return weights;
}

void FlatGroup::make_exact(ops::MasterWeight& weights) const {
  if (shards_->values_size() == shards_->own_size()) return weights.make_exact();
  const at::ScalarType type = weights.value.scalar_type();
  if (weights.rest.defined() || type == at::kFloat) return;
  weights.rest =
      ops::zeros({shards_->own_size()},
                 weights.value.options().dtype(type == at::kHalf ? at::kFloat : at::kShort));
  for (const Share& share : shards_->shares()) {
    const ops::MasterWeight own = shards_->weights_of(share, weights);
    if (type == at::kHalf) own.rest.copy_(own.value);
  }
}

void FlatGroup::convert(at::ScalarType type) {
  if (whole_size_ == 0 || weights_.value.scalar_type() == type) return;
  const ops::MasterWeight converted = zeros(weights_.value.options().dtype(type), true);
  for (const Share& share : shards_->shares(kConversionPiece))
    shards_->weights_of(share, converted).write(shards_->weights_of(share, weights_).read());
  weights_ = converted;
  point_at_buffers();
  shards_->publish(weights_.value);
}

ops::MasterWeight FlatGroup::copy_weights(bool exact) const {
  mesh_->lane().drain();
  ops::MasterWeight copy{
      ops::empty(weights_.value.sizes(), weights_.value.options()).copy_(weights_.value), {}};
  if (exact) make_exact(copy);
  if (exact && weights_.rest.defined()) copy.rest.copy_(weights_.rest);
  return copy;
}

void FlatGroup::swap_values(Tensor& other) {
  require(
      other.sizes() == weights_.value.sizes() && other.dtype() == weights_.value.dtype(),
      "The model's type or adapter has changed since the trainer was made. Make a new trainer.");
  mesh_->lane().drain();
  std::swap(weights_.value, other);
  point_at_buffers();
}

void FlatGroup::set_gradients(std::optional<at::ScalarType> type) {
  if (type) make_exact(weights_);
  grads_ =
      type ? ops::zeros({shards_->grads_size()}, weights_.value.options().dtype(type)) : Tensor();
  point_at_buffers();
}

void FlatGroup::reseed(uint64_t key) {
  // Errors of rounding cancel over the ranks only if their draws differ.
  dither_ = ops::Dither(mesh_->alone() ? key : Hash().add(key).add(mesh_->world.rank()).value());
}

void FlatGroup::point_at_buffers() {
  shards_->attach({weights_.value, grads_, &dither_});
  for (Parameter& parameter : parameters_) {
    const auto view = [&](const Tensor& unit) {
      NamedTensor place = parameter.place;
      place.offset -= shards_->first_of(parameter.unit);
      return place.in(unit);
    };
    const ops::Weight unit = shards_->buffers_of(parameter.unit);
    if (parameter.shown_in != nullptr)
      *parameter.shown_in = {view(unit.value), view(unit.grad), &dither_};
  }
}

Tensors FlatGroup::gradients_where(const std::function<bool(const NamedTensor&)>& test) const {
  std::vector<Share> runs;
  for (const auto& [tensor, share, region] : placement_.pieces()) {
    if (!test(tensors_[tensor])) continue;
    const bool joins = !runs.empty() && runs.back().first + runs.back().size == share.first &&
                       runs.back().own + runs.back().size == share.own;
    if (joins) {
      runs.back().size += share.size;
    } else {
      runs.push_back(share);
    }
  }
  Tensors found;
  for (const Share& run : runs) found.push_back(shards_->grads_of(run));
  return found;
}

void FlatGroup::sum_repeated_gradients() const {
  if (!mesh_->tensor.alone()) {
    sum_together(gradients_where(&NamedTensor::is_uncut),
                 [&](const Tensor& all) { mesh_->tensor.all_reduce(all); });
  }
  const comm::Group& pipeline = mesh_->pipeline;
  const auto is_tied = [](const NamedTensor& tensor) { return tensor.holding > Holding::kOwn; };
  for (const Tensor& own : pipeline.alone() ? Tensors() : gradients_where(is_tied)) {
    const int64_t other = pipeline.size() - 1 - pipeline.rank();
    const Tensor theirs = ops::empty(own.sizes(), own.options());
    // In opposite orders at the two ends, which NCCL needs.
    if (pipeline.rank() == 0) pipeline.send(own, other)();
    pipeline.receive(theirs, other)();
    if (pipeline.rank() != 0) pipeline.send(own, other)();
    own.add_(theirs);
  }
}

void FlatGroup::drop_idle_gradients() const {
  for (const Tensor& grad :
       gradients_where([](const NamedTensor& tensor) { return tensor.traits.is_idle; }))
    grad.zero_();
}

Tensors FlatGroup::counted_gradients() const {
  if (mesh_->alone()) return {grads_};
  if (!shards_->is_first_holder()) return {};
  return gradients_where([&](const NamedTensor& tensor) {
    return tensor.holding != Holding::kTiedCopy && (!tensor.is_uncut || mesh_->tensor.rank() == 0);
  });
}

void FlatGroup::add_values_to(Hash& hash) const {
  constexpr int64_t kPiece = int64_t{1} << 24;
  if (whole_size_ == 0) return;
  const auto add = [&](const Tensor& host) {
    hash.add_bytes(host.const_data_ptr(), host.nbytes());
  };
  if (mesh_->alone()) {
    for (const Tensor& piece : weights_.value.split(kPiece)) add(piece.cpu());
    return;
  }
  mesh_->world.meet("reading the model's weights");
  // The first rank lays out one process's buffer, a piece at a time. Only its hash is right.
  const Tensor piece = ops::zeros({mesh_->is_first() ? std::min(kPiece, whole_size_) : 0},
                                  weights_.value.scalar_type());
  int64_t start = 0;
  const auto values_of = [&](const Share& share) {
    return shards_->weights_of(share, weights_).value;
  };
  for (int64_t index = 0; index < std::ssize(wholes_); ++index) {
    const Tensor whole = placement_.gather(index, values_of, 0);
    if (!whole.defined()) continue;
    const comm::Range all{wholes_[index].offset, whole.numel()};
    for (;; start += kPiece) {
      if (const comm::Range part = all.within({start, kPiece}); part.size > 0) {
        piece.narrow(0, part.first - start, part.size)
            .copy_(whole.flatten().narrow(0, part.first - all.first, part.size));
      }
      if (all.end() <= start + kPiece) break;
      add(piece);
      piece.zero_();
    }
  }
  if (mesh_->is_first()) add(piece.narrow(0, 0, whole_size_ - start));
}

}  // namespace burnish::nn
