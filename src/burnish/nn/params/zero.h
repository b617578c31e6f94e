#pragma once

#include <vector>

#include "burnish/comm/mesh.h"
#include "burnish/kernels/arguments.h"
#include "burnish/ops/optim/master_weight.h"
#include "burnish/ops/optim/stochastic_rounding.h"

namespace burnish::nn {

/// Each parameter and share starts on a cache line in every buffer, and on a block of an 8-bit
/// moment.
constexpr int64_t kAlignment = kernels::kMomentBlock;

/// A stretch of a flat layout that this rank updates.
struct Shard {
  int64_t first = 0;         // in the layout
  int64_t local_offset = 0;  // among this rank's shares, end to end
  int64_t size = 0;

  [[nodiscard]] Shard narrow(int64_t skipped, int64_t count) const {
    return {first + skipped, local_offset + skipped, count};
  }
};

/// Data parallel and ZeRO for one flat layout. It is a row of units, such as layers, each made of
/// buckets, and a rank has an equal share of each bucket. From stage 1 on, a rank keeps only its
/// shares of the state; from 2 on, of the gradients too; and at 3, of the values as well. The whole
/// of a unit then exists only while it is worked on.
///
/// Transfers run in the mesh's lane. The replicas must all make the same calls in the same order.
class ZeroSharding {
 public:
  ZeroSharding(comm::MeshPtr mesh, int64_t most_stage, comm::Mesh::ReplicaGroups replicas);

  /// Ends a unit at `size`, and returns where the next starts.
  int64_t end_unit(int64_t size);
  /// Comes once all units are declared.
  void choose_bucket_size(at::Device device);
  /// Takes the group's buffers, of `values_size` and `grads_size`. Nothing may be under way.
  void attach(const ops::Weight& buffers);

  [[nodiscard]] int64_t units() const { return std::ssize(units_); }
  [[nodiscard]] int64_t unit_offset(int64_t unit) const { return units_.at(unit).range.first; }
  [[nodiscard]] int64_t local_size() const { return size_ / shard_group_.size(); }
  [[nodiscard]] int64_t values_size() const { return stage_ == 3 ? local_size() : size_; }
  [[nodiscard]] int64_t grads_size() const { return stage_ >= 2 ? local_size() : size_; }
  /// Whether no earlier rank has the same shares.
  [[nodiscard]] bool is_primary_replica() const;
  /// In order, and cut so that none is longer than `most`. `own` picks some of them.
  [[nodiscard]] std::vector<Shard> shards(int64_t most = INT64_MAX,
                                          comm::Range own = {0, INT64_MAX}) const;
  /// A share of the group's weights, or of a copy of them.
  [[nodiscard]] ops::MasterWeight weights_of(const Shard& share,
                                             const ops::MasterWeight& all) const;
  [[nodiscard]] Tensor grads_of(const Shard& share) const;
  /// A unit's whole values and gradients. Views of them last, though their memory comes and goes.
  [[nodiscard]] ops::Weight buffers_of(int64_t unit) const;

  /// Starts to gather a unit's values.
  void prefetch(int64_t unit);
  /// Returns once they can be computed with.
  void unshard(int64_t unit);
  void reshard(int64_t unit);
  /// While it is set, no unit is dropped.
  void keep_unsharded(bool keep);
  /// Whether each use of a unit is a collective.
  [[nodiscard]] bool gathers_on_use() const { return stage_ == 3 && !keeps_unsharded_; }

  /// Comes before anything is added to a unit's gradient.
  void allocate_gradient(int64_t unit);
  /// Comes when a pass has no more to add, and starts the sum over replicas if it is due.
  void reduce_gradient(int64_t unit, bool last_micro_batch);
  /// Comes after this rank's shares of `values` have changed: the group's own, or a copy's.
  void all_gather_weights(const Tensor& values);

 private:
  /// A tensor that can be viewed while it has no memory.
  class Transient {
   public:
    Transient() = default;
    Transient(int64_t size, const at::TensorOptions& options);
    [[nodiscard]] const Tensor& view() const { return view_; }
    [[nodiscard]] const Tensor& memory() const { return memory_; }
    void allocate();
    Tensor release();

   private:
    void point_at(void* data) const;
    Tensor view_;
    Tensor memory_;
  };

  struct Unit {
    comm::Range range;
    Transient values;
    Transient grads;
    comm::CommStream::Event ready = 0;
  };

  /// A unit's buckets, from its own start.
  [[nodiscard]] std::vector<comm::Range> buckets_of(const Unit& unit) const;
  [[nodiscard]] Shard shard_of(const Unit& unit, const comm::Range& bucket) const;
  comm::CommStream::Event enqueue(std::function<void()> task);

  comm::MeshPtr mesh_;
  comm::Mesh::ReplicaGroups replicas_;
  int64_t stage_;
  comm::Group shard_group_;  // the ranks that a bucket is shared among
  std::vector<Unit> units_;
  int64_t size_ = 0;
  int64_t bucket_size_ = 0;
  ops::Weight buffers_;
  comm::CommStream::Event reducing_ = 0;
  bool keeps_unsharded_ = false;
};

}  // namespace burnish::nn
