#pragma once

#include "burnish/core/fields.h"
#include "burnish/doctor/findings.h"

namespace burnish::doctor {

struct CheckupOptions {
  std::filesystem::path folder = ".";  // whose disk is looked at
  std::vector<at::Device> devices;     // the accelerators that torch can use
  double load_seconds = 20;
  bool wants_gpus = true;             // or the devices were left out on purpose
  std::function<bool()> should_stop;  // optional
};

/// All that is known of a machine, and what to make of it.
struct Checkup {
  std::optional<HostInfo> host;  // with the next, unset for another machine's topology
  std::optional<CpuBackend> cpu_backend;
  std::string torch;  // its build
  std::string driver;
  std::string no_gpus;  // why there are none
  std::vector<GpuInfo> gpus;
  std::map<std::string, ops::KernelReport> device_kernels;
  Topology topology;
  std::optional<CollectiveBandwidth> collectives;
  Findings findings;

  /// Loads every idle GPU at once, so that the supply and the cooling meet what a run would ask.
  static Checkup of_this_machine(const CheckupOptions& options);
  static Checkup of_topology(std::string_view text, const std::string& place);
  /// `on_these_gpus` if the ranks ran on this machine's cards, and on no others.
  void add(const CollectiveBandwidth& measured, bool on_these_gpus);

  [[nodiscard]] Json json() const;
  [[nodiscard]] std::string text() const;
};

}  // namespace burnish::doctor
