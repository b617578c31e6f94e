#pragma once

#include <string>

#include "burnish/core/fields.h"
#include "burnish/hardware/probe.h"

namespace burnish::plan {

struct Link {
  double bandwidth = 0;  // each way, for each rank
  double latency = 0;    // of one hop
};

/// The ranks' devices, and what joins them.
struct Hardware {
  std::string name;
  bool is_measured = false;
  at::Device device = at::kCPU;
  doctor::Throughput throughput;  // of one rank
  double fp8_speedup = 1;         // of its matrix products
  double memory_bytes = 0;
  int64_t ranks_per_node = 1;
  Link intra_node;  // within a node
  Link inter_node;
  double host_bandwidth = 0;

  /// From the options gpu, gpus_per_node, gpu_link and network_gbit of docs/planning.md.
  static Hardware from_options(const Fields& options, at::ScalarType type);
  /// Measures a device, which on a CPU so many ranks share. `options` are as above, without gpu.
  static Hardware measure(at::Device device, at::ScalarType type, int64_t local_ranks,
                          const Fields& options);

  /// The seconds in which `count` ranks that lie `stride` apart gather or scatter `bytes` in all.
  [[nodiscard]] double ring_seconds(double bytes, int64_t count, int64_t stride) const;
  /// Likewise, for each to share out `bytes` of its own among all.
  [[nodiscard]] double all_to_all_seconds(double bytes, int64_t count, int64_t stride) const;
  /// For one message to a rank so far away.
  [[nodiscard]] double send_seconds(double bytes, int64_t stride) const;
};

}  // namespace burnish::plan
