#pragma once

#include <string>

#include "burnish/core/fields.h"
#include "burnish/doctor/probe.h"

namespace burnish::plan {

struct Wire {
  double bytes_a_second = 0;  // each way, for each rank
  double latency = 0;         // of one hop
};

/// The ranks' devices, and what joins them.
struct Hardware {
  std::string name;
  bool is_measured = false;
  at::Device device = at::kCPU;
  doctor::Rates rates;  // of one rank
  double fp8_gain = 1;  // of its matrix products
  double memory_bytes = 0;
  int64_t ranks_a_node = 1;
  Wire near;  // within a node
  Wire far;
  double host_bytes_a_second = 0;

  /// From the options gpu, gpus_per_node, gpu_link and network_gbit of docs/planning.md.
  static Hardware described(const Fields& options, at::ScalarType type);
  /// Measures a device, which on a CPU so many ranks share. `options` are as above, without gpu.
  static Hardware here(at::Device device, at::ScalarType type, int64_t local_ranks,
                       const Fields& options);

  /// The seconds in which `count` ranks that lie `stride` apart gather or scatter `bytes` in all.
  [[nodiscard]] double ring(double bytes, int64_t count, int64_t stride) const;
  /// Likewise, for each to share out `bytes` of its own among all.
  [[nodiscard]] double exchange(double bytes, int64_t count, int64_t stride) const;
  /// For one message to a rank so far away.
  [[nodiscard]] double send(double bytes, int64_t stride) const;
};

}  // namespace burnish::plan
