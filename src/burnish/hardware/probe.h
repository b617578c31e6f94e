#pragma once

#include <functional>

#include "burnish/comm/group.h"

/// Microbenchmarks of the engine's own ops on this hardware.
namespace burnish::hardware {

struct Throughput {
  double matmul_flops = 0;      // per second, over a large linear layer's three GEMMs
  double attention_flops = 0;   // per second, counting only unmasked pairs
  double memory_bandwidth = 0;  // bytes per second, read or written
  double launch_seconds = 0;    // host time per kernel launch
};

/// Takes about `seconds`.
Throughput measure_throughput(at::Device device, at::ScalarType dtype, double seconds = 3);

/// Runs GEMMs for as long as `should_continue` returns true.
void keep_busy(at::Device device, at::ScalarType dtype,
               const std::function<bool()>& should_continue);

/// Bus bandwidths, as in nccl-tests: the bytes per second that leave each rank.
struct CollectiveBandwidth {
  int64_t ranks = 0;
  double all_reduce = 0;
  double all_gather = 0;
  double all_to_all = 0;
  double latency = 0;  // the seconds of a tiny all-reduce
};

/// Collective over `ranks`.
CollectiveBandwidth measure_collectives(const comm::Group& ranks, at::Device device);

}  // namespace burnish::hardware
