#pragma once

#include "burnish/plan/hardware.h"
#include "burnish/plan/job.h"

/// The arithmetic and the memory traffic of a model's parts.
namespace burnish::plan {

struct OpCost {
  double matmul_flops = 0;  // operations
  double attention_flops = 0;
  double bytes = 0;
  double launches = 0;

  OpCost& operator+=(const OpCost& other);
  friend OpCost operator+(OpCost a, const OpCost& b) { return a += b; }
  friend OpCost operator*(double times, const OpCost& one) {
    return {times * one.matmul_flops, times * one.attention_flops, times * one.bytes,
            times * one.launches};
  }
  [[nodiscard]] double seconds(const Hardware& hardware) const;
};

/// What one rank has of a micro-batch.
struct RankBatch {
  double tokens = 0;
  double targets = 0;
  double length = 0;  // of a document that gives a token as many keys as these have
};

struct ForwardBackward {
  OpCost forward;
  OpCost backward;
};

/// Some layers of one model, on one rank.
struct CostModel {
  const Job& job;
  const Hardware& hardware;
  const ParameterCounts& model;
  const comm::ParallelDims& layout;

  /// `again` gets what recomputing adds.
  [[nodiscard]] ForwardBackward layer(int64_t index, const RankBatch& portion,
                                      const SavedBytes& saved, const nn::Recompute& recompute,
                                      OpCost& again) const;
  [[nodiscard]] ForwardBackward head(double targets) const;
  [[nodiscard]] ForwardBackward vision(double patches, double pairs, int64_t recomputed,
                                       OpCost& again) const;
  /// A forward pass of the whole model, head included.
  [[nodiscard]] OpCost prefill(const RankBatch& portion) const;
  /// One new token for each of `rows`, which together see `cached` others.
  [[nodiscard]] OpCost decode_step(double rows, double cached) const;
};

}  // namespace burnish::plan
