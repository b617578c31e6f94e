#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <vector>

#include "burnish/core/fields.h"

namespace burnish::comm {

/// How a job's ranks share its work. A rank's number counts through the axes with tensor fastest,
/// then context, data and pipeline, so the chattiest axis joins the nearest devices.
struct ParallelDims {
  int64_t world_size = 1;
  int64_t local_world_size = 1;  // on this machine, whose memory they share
  int64_t tp = 1;
  int64_t cp = 1;
  int64_t pp = 1;
  int64_t virtual_stages = 1;  // of layers that each pipeline rank has; above 1, they interleave
  int64_t ep = 1;              // of the replicas, which then share each layer's experts
  int64_t zero_stage = 0;
  int64_t zero_shards = 1;  // that ZeRO cuts the state into; other replicas repeat them

  std::optional<at::ScalarType> reduce_dtype;  // that gradients travel in, if not their own
  int64_t bucket_bytes = 0;                    // 0 suits the device
  bool overlap_comm = true;

  /// From the options of docs/parallel.md. Refuses sizes that do not fit `ranks`.
  static ParallelDims read(const Fields& options, int64_t ranks);

  [[nodiscard]] int64_t dp() const { return world_size / (tp * cp * pp); }
  /// The ranks that compute with the same weights.
  [[nodiscard]] int64_t replicas() const { return dp() * cp; }
  /// The ranks that ZeRO cuts an expert's state over.
  [[nodiscard]] int64_t expert_zero_shards() const;
  /// Whether each micro-batch has collectives among the replicas, so that all need as many.
  [[nodiscard]] bool needs_lockstep() const { return zero_stage >= 2 || ep > 1; }
  /// Whether one micro-batch takes several ranks.
  [[nodiscard]] bool is_model_parallel() const { return dp() < world_size; }
  /// Such as "data 2 (ZeRO 1) x tensor 2".
  [[nodiscard]] std::string describe() const;
  /// Throws InputError that gives the `problem`, and the options of `instead` that differ.
  [[noreturn]] void reject_layout(const std::string& problem, ParallelDims instead) const;

  /// All sets of `count` ranks that lie `stride` apart.
  [[nodiscard]] std::vector<std::vector<int64_t>> rank_groups(int64_t count, int64_t stride) const;
};

/// The greatest divisor of `number` that is at most `most`.
int64_t largest_divisor(int64_t number, int64_t most);

}  // namespace burnish::comm
