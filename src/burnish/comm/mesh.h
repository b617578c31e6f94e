#pragma once

#include "burnish/comm/group.h"
#include "burnish/comm/parallel_dims.h"
#include "burnish/comm/stream.h"

namespace burnish::comm {

/// Creates a process group for each list of ranks, and returns the one that contains this rank, or
/// null.
using GroupFactory =
    std::function<std::shared_ptr<Transport>(const std::vector<std::vector<int64_t>>&)>;

/// The device mesh: this rank's process group along each parallel dimension.
class Mesh {
 public:
  /// Collective. Every rank must pass the same `dims`. The first group that it creates is `world`.
  Mesh(const ParallelDims& dims, at::Device device, const GroupFactory& connect);
  /// The mesh of a run with one process, in which every group has one rank.
  static const std::shared_ptr<const Mesh>& single_process();

  ParallelDims dims;
  Group world;
  Group tensor;
  Group context;
  Group data;
  Group pipeline;
  Group experts;  // expert parallelism: the ranks that a layer's experts are split over
  /// The data-parallel replicas, factored as in hybrid sharding (HSDP). Only the comm stream uses
  /// these groups.
  struct ReplicaGroups {
    Group shard;      // the ranks that ZeRO shards over
    Group replicate;  // the ranks that hold the same shard
  };
  ReplicaGroups replicas;
  ReplicaGroups expert_replicas;
  // Duplicates of `world`, for the threads that write checkpoints and final models.
  Group checkpoints;
  Group results;

  /// One direction between two adjacent pipeline stages; with interleaving, the stages form a ring.
  /// Each channel has its own group, so no message queues behind one that goes the other way.
  struct P2pChannel {
    Group pair;
    [[nodiscard]] int64_t peer() const { return 1 - pair.rank(); }
  };
  struct Direction {
    P2pChannel in;
    P2pChannel out;
  };
  Direction forward;   // activations
  Direction backward;  // their gradients

  [[nodiscard]] CommStream& comm_stream() const { return *comm_stream_; }
  [[nodiscard]] bool is_single_process() const { return world.is_single_rank(); }
  [[nodiscard]] bool is_rank_zero() const { return world.rank() == 0; }
  [[nodiscard]] bool is_last_stage() const { return pipeline.rank() + 1 == pipeline.size(); }
  /// True on exactly one rank of each data-parallel replica: the one whose losses and metrics
  /// count.
  [[nodiscard]] bool is_reporting_rank() const {
    return is_last_stage() && tensor.rank() == 0 && context.rank() == 0;
  }
  /// The sum of `values` over the reporting ranks, returned on every rank.
  [[nodiscard]] Tensor sum_over_reporting_ranks(const Tensor& values) const;

 private:
  Mesh();
  void connect_stages(const GroupFactory& connect);

  std::unique_ptr<CommStream> comm_stream_;
};

using MeshPtr = std::shared_ptr<const Mesh>;

}  // namespace burnish::comm
