#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <vector>

#include "burnish/core/fields.h"

namespace burnish::comm {

/// The size of each parallel dimension. Ranks are numbered with tensor parallelism varying fastest,
/// then context, data and pipeline, so the dimension with the most traffic spans the nearest
/// devices.
struct ParallelDims {
  int64_t world_size = 1;
  int64_t local_world_size = 1;  // ranks on this machine, which share its host memory
  int64_t tp = 1;                // tensor parallel
  int64_t cp = 1;                // context parallel
  int64_t pp = 1;                // pipeline parallel
  int64_t virtual_stages = 1;    // model chunks per pipeline rank; above 1, 1F1B is interleaved
  int64_t ep = 1;                // expert parallel; it divides replicas()
  int64_t zero_stage = 0;
  int64_t zero_shards = 1;  // ranks that ZeRO shards over; the other replicas repeat the shards

  std::optional<at::ScalarType> reduce_dtype;  // for gradient reduction; by default, the gradient's
  int64_t bucket_bytes = 0;                    // 0: the device's default
  bool overlap_comm = true;

  /// Reads the options of docs/parallel.md. Rejects sizes that do not divide `ranks`.
  static ParallelDims read(const Fields& options, int64_t ranks);

  [[nodiscard]] int64_t dp() const { return world_size / (tp * cp * pp); }
  /// The number of ranks that compute with the same weights.
  [[nodiscard]] int64_t replicas() const { return dp() * cp; }
  /// As `zero_shards`, for the experts' parameters.
  [[nodiscard]] int64_t expert_zero_shards() const;
  /// Whether every micro-batch has collectives among the replicas, so that they must all run the
  /// same number of micro-batches.
  [[nodiscard]] bool needs_lockstep() const { return zero_stage >= 2 || ep > 1; }
  /// Whether a micro-batch is split over ranks, by tensor, context or pipeline parallelism.
  [[nodiscard]] bool is_model_parallel() const { return dp() < world_size; }
  /// Such as "data 2 x tensor 2, ZeRO 1 over 2".
  [[nodiscard]] std::string describe() const;
  /// Throws an InputError that states `problem`, and names the options that `suggestion` changes.
  [[noreturn]] void reject_layout(const std::string& problem, ParallelDims suggestion) const;

  /// Partitions the world into groups of `count` ranks that lie `stride` apart.
  [[nodiscard]] std::vector<std::vector<int64_t>> rank_groups(int64_t count, int64_t stride) const;
};

/// The largest divisor of `number` that is at most `limit`.
int64_t largest_divisor(int64_t number, int64_t limit);

}  // namespace burnish::comm
