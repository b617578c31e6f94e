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

  static Estimate of(const ShardedJob& run, const MemoryOverrides& wish, const Hardware& hardware);
};

/// The fastest that fit, best first, among all layouts of `given`'s ranks for which `accepts` does
/// not throw InputError. Each shares the same `rows` of an update evenly, and so trains alike.
std::vector<Estimate> search(const Job& job, const Hardware& hardware,
                             const comm::ParallelDims& given, int64_t rows,
                             const std::function<void(const comm::ParallelDims&)>& accepts,
                             size_t most);

}  // namespace burnish::plan
