#pragma once

#include <optional>
#include <string>

#include "burnish/hardware/nvml.h"

/// Explains a throttled GPU, both for `burnish doctor` and for warnings during a run.
namespace burnish::hardware {

constexpr const char* kCablingFix =
    "Check the cables. A 6-pin PCIe cable gives 75 W, an 8-pin 150 W, and a 12-pin 500 to 600 W. "
    "Run one cable from the supply to each socket, never a split one, and use a supply that holds "
    "its voltage at peak load.";
constexpr const char* kCoolingFix =
    "Clean the fans and fins, leave a gap beside the GPU, and bring in cooler air. 70 to 75 °C "
    "under load is healthy.";

struct Throttling {
  std::string code;  // stable, for programs
  std::string subject;
  std::string what;
  std::string cost;
  std::string fix;
};

/// Unset unless the GPU is throttled for heat or power.
std::optional<Throttling> throttling_of(const GpuInfo& gpu);

/// A sentence on the speed that a loaded GPU loses to its low clock, or else `otherwise`.
std::string clock_cost(const GpuInfo& gpu, const std::string& otherwise);

}  // namespace burnish::hardware
