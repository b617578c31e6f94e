#pragma once

#include <functional>

#include "burnish/comm/group.h"

/// Short measurements of what the hardware gives the engine's own ops.
namespace burnish::doctor {

struct Throughput {
  double matmul_flops = 0;      // operations a second, in a large linear layer's three products
  double attention_flops = 0;   // likewise, counting only visible pairs
  double memory_bandwidth = 0;  // bytes a second, read or written
  double launch_seconds = 0;    // the seconds that starting a kernel takes the host
};

/// Takes about `seconds`.
Throughput measure_throughput(at::Device device, at::ScalarType type, double seconds = 3);

/// Multiplies matrices for as long as `goes_on` says.
void keep_busy(at::Device device, at::ScalarType type, const std::function<bool()>& goes_on);

/// Bandwidths are nccl-tests' bus bandwidths: the bytes a second that leave each rank.
struct CollectiveBandwidth {
  int64_t ranks = 0;
  double all_reduce = 0;
  double all_gather = 0;
  double all_to_all = 0;
  double latency = 0;  // the seconds of a tiny all-reduce
};

/// Every rank must call it.
CollectiveBandwidth measure_collectives(const comm::Group& ranks, at::Device device);

}  // namespace burnish::doctor
