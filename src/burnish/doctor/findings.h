#pragma once

#include <span>

#include "burnish/hardware/host.h"
#include "burnish/hardware/nvml.h"
#include "burnish/hardware/probe.h"
#include "burnish/ops/runtime/dispatch.h"

/// Turns readings and measurements into findings.
namespace burnish::doctor {

struct Finding {
  enum Level : uint8_t { kProblem, kWarning, kNote };
  Level level = kNote;
  std::string code;  // stable, for programs
  std::string subject;
  std::string what;
  std::string cost;
  std::string fix;
};
using Findings = std::vector<Finding>;

/// The engine's threads, kernels and throughput on this CPU.
struct CpuBackend {
  int threads = 0;
  std::string best_kernels;
  ops::KernelReport kernels;
  double peak_flops = 0;  // on values in registers
  hardware::Throughput throughput;
};

void diagnose(const hardware::HostInfo& host, const CpuBackend& backend, size_t gpus,
              Findings& findings);
void diagnose(const std::string& device, const ops::KernelReport& kernels, Findings& findings);
void diagnose(const hardware::GpuInfo& gpu, Findings& findings);
/// Compares GPUs of the same model with each other.
void diagnose(std::span<const hardware::GpuInfo> gpus, Findings& findings);
void diagnose(const hardware::Topology& topology, Findings& findings);
/// `expected` is in bytes per second, or 0 if unknown.
void diagnose(const hardware::CollectiveBandwidth& collectives, double expected,
              Findings& findings);

}  // namespace burnish::doctor
