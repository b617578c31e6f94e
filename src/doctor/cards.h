#pragma once

#include <c10/core/Device.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "burnish/doctor/topology.h"

/// NVIDIA's GPUs, as NVML sees them. Nothing here changes a setting. What a card does not tell is
/// left unset.
namespace burnish::doctor {

/// What changes from moment to moment.
struct Reading {
  std::optional<double> watts;
  std::optional<int> degrees;
  std::optional<int> megahertz;
  std::optional<int> busy_percent;
  std::optional<int> generation;  // of PCIe, which an idle card lowers to save power
  std::optional<int> width;
  uint64_t reasons = 0;  // nvml_calls.h

  [[nodiscard]] bool is_loaded() const { return busy_percent >= 80; }
  [[nodiscard]] bool is_too_hot() const;
  [[nodiscard]] bool is_braked() const;
  /// By the hardware, whether or not it gives the cause.
  [[nodiscard]] bool is_slowed() const;
  /// Keeps the worse of each figure, but prefers readings under load.
  void add(const Reading& later);
};

struct Card {
  int index = 0;  // as nvidia-smi counts
  std::string name;
  std::string bus;    // such as 0000:3b:00.0
  std::string fault;  // why it does not answer
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> used_bytes;
  std::optional<double> watt_limit;
  std::optional<double> default_watt_limit;
  std::optional<double> braked_seconds;  // since the driver was loaded
  std::optional<int> slowdown_degrees;
  std::optional<int> most_megahertz;
  std::optional<int> slot_generation;  // the most that card and slot share
  std::optional<int> most_generation;
  std::optional<int> most_width;
  Reading reading;
  std::optional<double> matmul;  // measured, in operations a second
  std::optional<double> memory_bandwidth;
};

class Cards {
 public:
  /// With no library, no driver or no card, there are none, and `absence` says why.
  explicit Cards(std::filesystem::path root = "/");

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] const std::string& absence() const { return absence_; }
  /// Whether a driver is installed, but cannot be used.
  [[nodiscard]] bool is_broken() const { return is_broken_; }
  [[nodiscard]] std::string driver() const;
  [[nodiscard]] Card card(int index) const;
  [[nodiscard]] Reading read(int index) const;
  [[nodiscard]] Topology topology() const;
  /// The card behind one of torch's devices, which may be numbered in another order.
  [[nodiscard]] std::optional<int> index_of(at::Device device) const;

 private:
  class Library;

  [[nodiscard]] std::string link_between(int a, int b) const;

  std::filesystem::path root_;
  std::shared_ptr<const Library> library_;
  int count_ = 0;
  std::string absence_;
  bool is_broken_ = false;
};

}  // namespace burnish::doctor
