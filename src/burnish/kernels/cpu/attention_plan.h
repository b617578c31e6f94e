#pragma once

#include <cstdint>

#include "burnish/kernels/arguments.h"
#include "burnish/kernels/cpu/threads.h"

namespace burnish::kernels::cpu {

/// Queries and keys that see nothing outside each other, such as one packed document. Tiles are
/// laid from a segment's start, so its results do not depend on its neighbours.
struct Segment {
  int64_t query;
  int64_t query_end;
  int64_t key;
  int64_t key_end;
  int64_t first_tile;
};

/// Adjacent keys of which a block of queries sees some.
struct KeyRun {
  int64_t key;
  int64_t count;
};

/// Works out from the column intervals which parts of the score matrix need computing.
class AttentionPlan {
 public:
  static constexpr int64_t kKeyTile = 16;
  static constexpr int64_t kMaxRun = 96;

  explicit AttentionPlan(const AttentionArgs& args);
  ~AttentionPlan();
  AttentionPlan(const AttentionPlan&) = delete;
  AttentionPlan& operator=(const AttentionPlan&) = delete;

  /// The segments cover every query and key, and the largest comes first.
  [[nodiscard]] int64_t segment_count() const;
  [[nodiscard]] const Segment& segment(int64_t index) const;

  /// The next run after `previous` that the queries [query, query_end) see. Start with
  /// {segment.key, 0}; a count of 0 ends the walk.
  [[nodiscard]] KeyRun next_run(const Segment& segment, int64_t query, int64_t query_end,
                                KeyRun previous) const;

 private:
  Scratch segments_;
  Scratch tiles_;
  int64_t segment_count_ = 0;
};

}  // namespace burnish::kernels::cpu
