#pragma once

#include "burnish/comm/group.h"
#include "burnish/comm/lane.h"
#include "burnish/comm/layout.h"

namespace burnish::comm {

/// Makes a process group of each set of ranks, and gives the one that has this rank, if any does.
using Connect = std::function<std::shared_ptr<Link>(const std::vector<std::vector<int64_t>>&)>;

/// A layout's groups, as one rank sees them.
class Mesh {
 public:
  /// Every rank must make it, with the same layout. The first group that it asks for is `world`.
  Mesh(const Layout& layout, at::Device device, const Connect& connect);
  /// That of a process that works alone.
  static const std::shared_ptr<const Mesh>& solo();

  Layout layout;
  Group world;
  Group tensor;
  Group context;
  Group data;
  Group pipeline;
  Group experts;  // the replicas that share a layer's experts
  /// The ranks that compute with the same weights. Only the lane uses them.
  struct Replicas {
    Group shards;
    Group repeats;  // of this rank's shard
  };
  Replicas replicas;
  Replicas expert_replicas;
  // All ranks again, for each of the threads that write.
  Group checkpoints;
  Group results;

  /// One direction of one step along the pipeline, which is a ring when chunks interleave. Each has
  /// a group of its own, so that no message is queued behind one that goes the other way.
  struct Edge {
    Group pair;
    [[nodiscard]] int64_t peer() const { return 1 - pair.rank(); }
  };
  struct Direction {
    Edge in;
    Edge out;
  };
  Direction onward;
  Direction back;

  [[nodiscard]] Lane& lane() const { return *lane_; }
  [[nodiscard]] bool alone() const { return world.alone(); }
  [[nodiscard]] bool is_first() const { return world.rank() == 0; }
  [[nodiscard]] bool is_last_stage() const { return pipeline.rank() + 1 == pipeline.size(); }
  /// Of the ranks that work on the same rows, the one whose results count.
  [[nodiscard]] bool reports() const {
    return is_last_stage() && tensor.rank() == 0 && context.rank() == 0;
  }
  /// The sum of the reporting ranks' values, on every rank.
  [[nodiscard]] Tensor total(const Tensor& values) const;

 private:
  Mesh();
  void connect_stages(const Connect& connect);

  std::unique_ptr<Lane> lane_;
};

using MeshPtr = std::shared_ptr<const Mesh>;

}  // namespace burnish::comm
