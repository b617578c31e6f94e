#pragma once

#include "burnish/plan/hardware.h"
#include "burnish/plan/job.h"

/// The arithmetic and the memory traffic of a model's parts.
namespace burnish::plan {

struct Effort {
  double matmul = 0;  // operations
  double attention = 0;
  double bytes = 0;
  double calls = 0;

  Effort& operator+=(const Effort& other);
  friend Effort operator+(Effort a, const Effort& b) { return a += b; }
  friend Effort operator*(double times, const Effort& one) {
    return {times * one.matmul, times * one.attention, times * one.bytes, times * one.calls};
  }
  [[nodiscard]] double seconds(const Hardware& hardware) const;
};

/// What one rank has of a micro-batch.
struct Portion {
  double tokens = 0;
  double targets = 0;
  double length = 0;  // of a document that gives a token as many keys as these have
};

struct BothWays {
  Effort forward;
  Effort backward;
};

/// Some layers of one model, on one rank.
struct Passage {
  const Job& job;
  const Hardware& hardware;
  const Inventory& model;
  const comm::Layout& layout;

  /// `again` gets what recomputing adds.
  [[nodiscard]] BothWays layer(int64_t index, const Portion& portion, const Saved& saved,
                               const nn::Recompute& recompute, Effort& again) const;
  [[nodiscard]] BothWays head(double targets) const;
  [[nodiscard]] BothWays sight(double patches, double pairs, int64_t recomputed,
                               Effort& again) const;
  /// A forward pass of the whole model, head included.
  [[nodiscard]] Effort reading(const Portion& portion) const;
  /// One new token for each of `rows`, which together see `cached` others.
  [[nodiscard]] Effort decoding(double rows, double cached) const;
};

}  // namespace burnish::plan
