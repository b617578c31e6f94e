#pragma once

#include <functional>

#include "burnish/plan/memory.h"
#include "burnish/plan/timing.h"

namespace burnish::plan {

struct Estimate {
  comm::ParallelDims layout;
  MemoryOverrides overrides;
  MemoryPolicy policy;
  Memory memory;
  Timing timing;
  bool fits = false;

  static Estimate of(const ShardedJob& run, const MemoryOverrides& overrides,
                     const Hardware& hardware);
};

/// Searches all parallel layouts of `given`'s ranks for which `accepts` does not throw InputError.
/// Returns the fastest that fit, best first. Each divides a step's `rows` evenly, so all train
/// alike.
std::vector<Estimate> search(const Job& job, const Hardware& hardware,
                             const comm::ParallelDims& given, int64_t rows,
                             const std::function<void(const comm::ParallelDims&)>& accepts,
                             size_t max_results);

}  // namespace burnish::plan
