#include "burnish/nn/shards.h"

#include <algorithm>

namespace burnish::nn {

Shards::Transient::Transient(int64_t size, const at::TensorOptions& options)
    : shell_(ops::empty({size}, options)) {
  point_at(nullptr);
}

void Shards::Transient::point_at(void* data) const {
  shell_.storage().set_data_ptr_noswap(at::DataPtr(data, shell_.device()));
}

void Shards::Transient::fill() {
  memory_ = ops::empty(shell_.sizes(), shell_.options());
  point_at(memory_.data_ptr());
}

Tensor Shards::Transient::take() {
  if (memory_.defined()) point_at(nullptr);
  return std::exchange(memory_, {});
}

Shards::Shards(comm::MeshPtr mesh, int64_t most_stage, comm::Mesh::Replicas replicas)
    : mesh_(std::move(mesh)),
      replicas_(std::move(replicas)),
      stage_(replicas_.shards.alone() ? 0 : std::min(mesh_->layout.zero_stage, most_stage)),
      over_(stage_ > 0 ? replicas_.shards : comm::Group()) {}

int64_t Shards::end_unit(int64_t size) {
  const int64_t grain = over_.size() * kAlignment;
  units_.push_back({{size_, (size - size_ + grain - 1) / grain * grain}});
  return size_ = units_.back().range.end();
}

void Shards::lay_out(at::Device device) {
  // A CPU sums a bucket while it is in the cache. NCCL needs large messages to fill a link.
  const int64_t usual = device.is_cpu() ? int64_t{8} << 20 : int64_t{256} << 20;
  const int64_t bytes = mesh_->layout.bucket_bytes > 0 ? mesh_->layout.bucket_bytes : usual;
  const int64_t grain = over_.size() * kAlignment;
  bucket_ = std::max<int64_t>(bytes / 4 / grain, 1) * grain;
}

void Shards::attach(const ops::Weight& buffers) {
  const auto renew = [](Transient& kept, const Unit& unit, const Tensor& like) {
    if (!like.defined()) kept = {};
    if (like.defined() && (!kept.shell().defined() || kept.shell().dtype() != like.dtype()))
      kept = {unit.range.size, like.options()};
  };
  for (Unit& unit : units_) {
    // A gather that is still under way holds its own memory.
    unit.values.take();
    unit.grads.take();
    if (stage_ == 3) renew(unit.values, unit, buffers.value);
    if (stage_ >= 2) renew(unit.grads, unit, buffers.grad);
  }
  buffers_ = buffers;
}

bool Shards::is_first_holder() const {
  return replicas_.repeats.rank() == 0 && (stage_ > 0 || replicas_.shards.rank() == 0);
}

std::vector<comm::Range> Shards::buckets_of(const Unit& unit) const {
  std::vector<comm::Range> buckets;
  for (int64_t first = 0; first < unit.range.size; first += bucket_)
    buckets.push_back({first, std::min(bucket_, unit.range.size - first)});
  return buckets;
}

Share Shards::share_of(const Unit& unit, const comm::Range& bucket) const {
  const int64_t first = unit.range.first + bucket.first;
  const comm::Range own = over_.range_of(bucket.size);
  return {first + own.first, first / over_.size(), own.size};
}

std::vector<Share> Shards::shares(int64_t most, comm::Range own) const {
  std::vector<Share> all;
  const auto add = [&](const Share& share) {
    const comm::Range part = own.within({share.own, share.size});
    for (int64_t done = 0; done < part.size; done += all.back().size)
      all.push_back(share.narrow(part.first - share.own + done, std::min(most, part.size - done)));
  };
  if (stage_ == 0) {
    add({0, 0, size_});
    return all;
  }
  for (const Unit& unit : units_) {
    for (const comm::Range& bucket : buckets_of(unit)) add(share_of(unit, bucket));
  }
  return all;
}

ops::MasterWeight Shards::weights_of(const Share& share, const ops::MasterWeight& all) const {
  return {all.value.narrow(0, stage_ == 3 ? share.own : share.first, share.size),
          all.rest.defined() ? all.rest.narrow(0, share.own, share.size) : Tensor()};
}

Tensor Shards::grads_of(const Share& share) const {
  return buffers_.grad.narrow(0, stage_ >= 2 ? share.own : share.first, share.size);
}

ops::Weight Shards::buffers_of(int64_t unit) const {
  const Unit& own = units_.at(unit);
  const auto in = [&](const Tensor& flat) {
    return flat.defined() ? flat.narrow(0, own.range.first, own.range.size) : flat;
  };
  return {stage_ == 3 ? own.values.shell() : in(buffers_.value),
          stage_ >= 2 ? own.grads.shell() : in(buffers_.grad)};
}

comm::Lane::Ticket Shards::start(std::function<void()> task) {
  const comm::Lane::Ticket ticket = mesh_->lane().add(std::move(task));
  if (!mesh_->layout.overlap) mesh_->lane().wait(ticket);
  return ticket;
}

void Shards::prefetch(int64_t index) {
  Unit& unit = units_.at(index);
  if (stage_ < 3 || unit.range.size == 0 || unit.values.memory().defined()) return;
  unit.values.fill();
  for (const comm::Range& bucket : buckets_of(unit)) {
    const Tensor all = unit.values.memory().narrow(0, bucket.first, bucket.size);
    over_.part_of(all).copy_(weights_of(share_of(unit, bucket), {buffers_.value, {}}).value);
    unit.ready = start([over = over_, all] { over.all_gather(all); });
  }
}

void Shards::use(int64_t unit) {
  if (stage_ == 0) return;
  prefetch(unit);
  mesh_->lane().wait(units_.at(unit).ready);
}

void Shards::drop(int64_t unit) {
  if (gathers()) units_.at(unit).values.take();
}

void Shards::keep_whole(bool keep) {
  keeps_whole_ = keep;
  for (int64_t unit = 0; unit < units(); ++unit) keep ? prefetch(unit) : drop(unit);
}

void Shards::open_gradient(int64_t index) {
  Transient& grads = units_.at(index).grads;
  if (!grads.shell().defined() || grads.memory().defined()) return;
  grads.fill();
  grads.memory().zero_();
}

void Shards::reduce(int64_t index, bool last_pass) {
  if ((replicas_.shards.alone() && replicas_.repeats.alone()) || !buffers_.grad.defined()) return;
  if (stage_ < 2 && !last_pass) return;
  Unit& unit = units_.at(index);
  // With one unit on its way and one being filled, memory stays bounded on a slow link.
  if (stage_ >= 2) mesh_->lane().wait(reducing_);
  const Tensor whole = stage_ >= 2 ? unit.grads.take() : buffers_of(index).grad;
  if (!whole.defined()) return;
  // A group that is not sharded itself is summed over the ranks that shard the others too.
  std::vector<comm::Group> others{replicas_.repeats};
  if (stage_ == 0) others.push_back(replicas_.shards);
  if (!last_pass) others.clear();
  for (const comm::Range& bucket : buckets_of(unit)) {
    reducing_ = start([all = whole.narrow(0, bucket.first, bucket.size),
                       kept = grads_of(share_of(unit, bucket)), seed = buffers_.dither->next(),
                       over = over_, others, wire = mesh_->layout.wire, stage = stage_] {
      const Tensor own = over.part_of(all);
      over.reduce_scatter(own, all, wire);
      if (stage == 1) {
        all.slice(0, 0, over.rank() * own.numel()).zero_();
        all.slice(0, (over.rank() + 1) * own.numel()).zero_();
      } else if (stage > 1 && kept.scalar_type() == at::kBFloat16) {
        ops::add_rounded(kept, own.to(at::kFloat), seed);
      } else if (stage > 1) {
        kept.add_(own);
      }
      for (const comm::Group& group : others) group.all_reduce(kept, wire);
    });
  }
}

void Shards::publish(const Tensor& values) {
  for (Unit& unit : units_) {
    unit.values.take();
    if (stage_ == 0 || stage_ == 3) continue;
    for (const comm::Range& bucket : buckets_of(unit)) {
      const Tensor all = values.narrow(0, unit.range.first + bucket.first, bucket.size);
      unit.ready = start([over = over_, all] { over.all_gather(all); });
    }
  }
}

}  // namespace burnish::nn
