#pragma once

#include <c10/core/Device.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "burnish/hardware/topology.h"

/// Read-only access to NVIDIA GPUs through NVML. Whatever a GPU does not report is left unset.
namespace burnish::hardware {

/// A GPU's momentary state.
struct GpuSample {
  std::optional<double> watts;
  std::optional<int> celsius;
  std::optional<int> clock_mhz;
  std::optional<int> utilization;
  std::optional<int> pcie_generation;  // an idle GPU lowers it to save power
  std::optional<int> pcie_width;
  uint64_t throttle_reasons = 0;  // the bits in nvml_api.h

  [[nodiscard]] bool is_loaded() const { return utilization >= 80; }
  [[nodiscard]] bool is_thermal_throttled() const;
  [[nodiscard]] bool is_power_braked() const;
  /// For heat or power, whether or not the hardware gives the cause.
  [[nodiscard]] bool is_throttled() const;
  /// Keeps the worse of each value, but prefers samples taken under load.
  void keep_worst(const GpuSample& later);
};

struct GpuInfo {
  int index = 0;  // as nvidia-smi counts
  std::string name;
  std::string pci_bus_id;  // such as 0000:3b:00.0
  std::string error;       // why it does not respond
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> used_bytes;
  std::optional<double> power_limit;
  std::optional<double> default_power_limit;
  std::optional<double> power_brake_seconds;  // since the driver was loaded
  std::optional<int> slowdown_celsius;
  std::optional<int> max_clock_mhz;
  std::optional<int> slot_pcie_generation;  // the highest that both GPU and slot support
  std::optional<int> max_pcie_generation;
  std::optional<int> max_pcie_width;
  GpuSample sample;
  std::optional<double> matmul_flops;  // measured
  std::optional<double> memory_bandwidth;

  /// Such as "GPU0".
  [[nodiscard]] std::string label() const { return "GPU" + std::to_string(index); }
};

class Nvml {
 public:
  /// Without the library, a driver or a GPU, `count` is 0 and `unavailable_reason` says why.
  explicit Nvml(std::filesystem::path root = "/");

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] const std::string& unavailable_reason() const { return unavailable_reason_; }
  /// Whether a driver is installed, but cannot be used.
  [[nodiscard]] bool is_broken() const { return is_broken_; }
  [[nodiscard]] std::string driver() const;
  [[nodiscard]] GpuInfo info(int index) const;
  [[nodiscard]] GpuSample sample(int index) const;
  [[nodiscard]] Topology topology() const;
  /// NVML's index for a torch device, which may be numbered differently.
  [[nodiscard]] std::optional<int> index_of(at::Device device) const;

 private:
  class Library;

  [[nodiscard]] std::string link_between(int a, int b) const;

  std::filesystem::path root_;
  std::shared_ptr<const Library> library_;
  int count_ = 0;
  std::string unavailable_reason_;
  bool is_broken_ = false;
};

}  // namespace burnish::hardware
