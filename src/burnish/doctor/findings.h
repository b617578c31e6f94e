#pragma once

#include <span>

#include "burnish/hardware/host.h"
#include "burnish/hardware/nvml.h"
#include "burnish/hardware/probe.h"
#include "burnish/ops/runtime/dispatch.h"

/// Judges what was read and measured.
namespace burnish::doctor {

struct Finding {
  enum Level : uint8_t { kProblem, kWarning, kNote };
  Level level = kNote;
  std::string code;  // for programs
  std::string subject;
  std::string what;
  std::string cost;
  std::string fix;
};
using Findings = std::vector<Finding>;

/// What the engine makes of the CPU.
struct CpuBackend {
  int threads = 0;
  std::string best_kernels;
  ops::KernelReport kernels;
  double peak_flops = 0;  // operations a second, on values in registers
  Throughput throughput;
};

void diagnose(const HostInfo& host, const CpuBackend& engine, size_t gpus, Findings& findings);
void diagnose(const std::string& device, const ops::KernelReport& kernels, Findings& findings);
void diagnose(const GpuInfo& card, Findings& findings);
/// Compares cards of one model with each other.
void diagnose(std::span<const GpuInfo> cards, Findings& findings);
void diagnose(const Topology& topology, Findings& findings);
/// `expected` is in bytes a second, or 0.
void diagnose(const CollectiveBandwidth& collectives, double expected, Findings& findings);

/// Why the card is being slowed and what to do, or nothing if it is not.
std::optional<Finding> throttling_of(const GpuInfo& card);

}  // namespace burnish::doctor
