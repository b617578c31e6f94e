#pragma once

#include "burnish/comm/group.h"
#include "burnish/comm/parallel_dims.h"
#include "burnish/comm/stream.h"

namespace burnish::comm {

/// Makes a process group of each set of ranks, and gives the one that has this rank, if any does.
using GroupFactory =
    std::function<std::shared_ptr<Transport>(const std::vector<std::vector<int64_t>>&)>;

/// A layout's groups, as one rank sees them.
class Mesh {
 public:
  /// Every rank must make it, with the same layout. The first group that it asks for is `world`.
  Mesh(const ParallelDims& layout, at::Device device, const GroupFactory& connect);
  /// That of a process that works alone.
  static const std::shared_ptr<const Mesh>& single_process();

  ParallelDims dims;
  Group world;
  Group tensor;
  Group context;
  Group data;
  Group pipeline;
  Group experts;  // the replicas that share a layer's experts
  /// The ranks that compute with the same weights. Only the lane uses them.
  struct ReplicaGroups {
    Group shard;
    Group replicate;  // of this rank's shard
  };
  ReplicaGroups replicas;
  ReplicaGroups expert_replicas;
  // All ranks again, for each of the threads that write.
  Group checkpoints;
  Group results;

  /// One direction of one step along the pipeline, which is a ring when chunks interleave. Each has
  /// a group of its own, so that no message is queued behind one that goes the other way.
  struct P2pChannel {
    Group pair;
    [[nodiscard]] int64_t peer() const { return 1 - pair.rank(); }
  };
  struct Direction {
    P2pChannel in;
    P2pChannel out;
  };
  Direction forward;
  Direction backward;

  [[nodiscard]] CommStream& comm_stream() const { return *comm_stream_; }
  [[nodiscard]] bool is_single_process() const { return world.is_single_rank(); }
  [[nodiscard]] bool is_rank_zero() const { return world.rank() == 0; }
  [[nodiscard]] bool is_last_stage() const { return pipeline.rank() + 1 == pipeline.size(); }
  /// Of the ranks that work on the same rows, the one whose results count.
  [[nodiscard]] bool is_reporting_rank() const {
    return is_last_stage() && tensor.rank() == 0 && context.rank() == 0;
  }
  /// The sum of the reporting ranks' values, on every rank.
  [[nodiscard]] Tensor sum_over_reporting_ranks(const Tensor& values) const;

 private:
  Mesh();
  void connect_stages(const GroupFactory& connect);

  std::unique_ptr<CommStream> comm_stream_;
};

using MeshPtr = std::shared_ptr<const Mesh>;

}  // namespace burnish::comm
