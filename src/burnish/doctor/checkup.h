#pragma once

#include "burnish/core/fields.h"
#include "burnish/doctor/findings.h"

namespace burnish::doctor {

struct CheckupOptions {
  std::filesystem::path folder = ".";  // its disk is checked
  std::vector<at::Device> devices;     // the accelerators that torch can use
  double load_seconds = 20;
  bool wants_gpus = true;             // false if the user chose the CPU
  std::function<bool()> should_stop;  // optional
};

/// A machine's description, and the findings about it.
struct Checkup {
  std::optional<hardware::HostInfo> host;  // this and the next are unset for a saved topology
  std::optional<CpuBackend> cpu_backend;
  std::string torch;  // its build
  std::string driver;
  std::string no_gpus;  // why there are none
  std::vector<hardware::GpuInfo> gpus;
  std::map<std::string, ops::KernelReport> device_kernels;
  hardware::Topology topology;
  std::optional<hardware::CollectiveBandwidth> collectives;
  Findings findings;

  /// Loads all idle GPUs at once, so that the power supply and cooling are stressed as in a run.
  static Checkup of_this_machine(const CheckupOptions& options);
  static Checkup of_topology(std::string_view text, const std::string& source);
  /// `on_these_gpus` says that the ranks ran only on this machine's GPUs.
  void add(const hardware::CollectiveBandwidth& measured, bool on_these_gpus);

  [[nodiscard]] Json json() const;
  [[nodiscard]] std::string text() const;
};

}  // namespace burnish::doctor
