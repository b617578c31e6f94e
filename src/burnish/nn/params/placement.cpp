#include "burnish/nn/params/placement.h"

#include <algorithm>
#include <map>

namespace burnish::nn {

Tensor NamedTensor::view_in(const Tensor& flat) const {
  if (!flat.defined()) return flat;
  const Tensor view = flat.narrow(0, offset, c10::multiply_integers(shape)).view(shape);
  return transposed ? view.t() : view;
}

ops::MasterWeight NamedTensor::view_in(const ops::MasterWeight& flat) const {
  return {view_in(flat.value), view_in(flat.remainder)};
}

std::vector<int64_t> NamedTensor::stored_shape() const {
  return transposed ? std::vector(shape.rbegin(), shape.rend()) : shape;
}

comm::Range Region::rows() const {
  return {row + first / columns, (first + size - 1) / columns - first / columns + 1};
}

std::pair<Tensor, int64_t> Region::slice_of(const Tensor& rows, int64_t first_row) const {
  const int64_t start = (first_row - row) * columns;
  const comm::Range found = comm::Range{first, size}.intersect({start, rows.size(0) * columns});
  if (found.size == 0) return {rows.new_empty({0}), 0};
  const Tensor block = rows.dim() == 1 ? rows : rows.narrow(1, column, columns).flatten();
  return {block.narrow(0, found.first - start, found.size), found.first - first};
}

Placement::Placement(comm::MeshPtr mesh, std::vector<NamedTensor> full_tensors,
                     const std::vector<NamedTensor>& local_tensors,
                     const std::vector<Shard>& shards)
    : mesh_(std::move(mesh)),
      full_tensors_(std::move(full_tensors)),
      holders_(full_tensors_.size()) {
  std::vector<Region> local;
  for (int64_t index = 0; index < std::ssize(local_tensors); ++index) {
    const NamedTensor& block = local_tensors[index];
    const comm::Range all{block.offset, c10::multiply_integers(block.shape)};
    auto shard = std::ranges::partition_point(
        shards, [&](const Shard& earlier) { return earlier.first + earlier.size <= all.first; });
    for (; shard != shards.end() && shard->first < all.end(); ++shard) {
      const comm::Range part = all.intersect({shard->first, shard->size});
      if (part.size == 0) continue;
      local.push_back({block.full_index, block.row, block.column, all.size / block.shape[0],
                       part.first - all.first, part.size});
      slices_.push_back({index, shard->narrow(part.first - shard->first, part.size), local.back()});
    }
  }
  std::map<Region, Holders> found;
  const auto by_rank = mesh_->world.all_gather_object("loading a model", local);
  for (int64_t rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const Region& region : by_rank[rank]) found[region].ranks.push_back(rank);
  }
  for (const ShardSlice& slice : slices_) found[slice.region].shard = slice.shard;
  for (auto& [region, holders] : found) {
    holders.region = region;
    holders_.at(region.full_index).push_back(std::move(holders));
  }
}

std::vector<ShardSlice> Placement::slices_of(int64_t full_index) const {
  const auto found = std::ranges::equal_range(
      slices_, full_index, {}, [](const ShardSlice& p) { return p.region.full_index; });
  return {found.begin(), found.end()};
}

Tensor Placement::gather(int64_t full_index, const Read& read, int64_t to) const {
  const comm::Group& world = mesh_->world;
  const bool receives = world.rank() == to;
  Tensor all = receives ? ops::empty(full_tensors_.at(full_index).shape, at::kFloat) : Tensor();
  for (const auto& [region, ranks, shard] : holders_.at(full_index)) {
    const int64_t from = std::ranges::binary_search(ranks, to) ? to : ranks[to % ranks.size()];
    Tensor values;
    if (from == world.rank()) values = read(shard).to(at::kCPU, at::kFloat).contiguous();
    if (from == world.rank() && !receives) world.send(values, to)();
    if (!receives) continue;
    if (from != to) {
      values = ops::empty({region.size}, at::kFloat);
      world.recv(values, from)();
    }
    const Tensor block = all.view({all.size(0), -1})
                             .narrow(0, region.rows().first, region.rows().size)
                             .narrow(1, region.column, region.columns);
    const Tensor dense = block.contiguous();
    dense.view({-1}).narrow(0, region.first % region.columns, region.size).copy_(values);
    if (!dense.is_same(block)) block.copy_(dense);
  }
  return all;
}

}  // namespace burnish::nn
