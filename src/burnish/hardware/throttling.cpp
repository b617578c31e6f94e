#include "burnish/hardware/throttling.h"

#include "burnish/core/error.h"

namespace burnish::hardware {

std::string clock_cost(const GpuInfo& gpu, const std::string& otherwise) {
  const int now = gpu.sample.clock_mhz.value_or(0);
  const int max_clock = gpu.max_clock_mhz.value_or(0);
  if (!gpu.sample.is_loaded() || now == 0 || now >= max_clock) return otherwise;
  return formatted(
      "It runs at {} of {} MHz, which costs up to {:.0f}% of its speed, and the other ranks wait "
      "for it.",
      now, max_clock, 100 - 100.0 * now / max_clock);
}

std::optional<Throttling> throttling_of(const GpuInfo& gpu) {
  const GpuSample& now = gpu.sample;
  if (!now.is_throttled()) return {};
  Throttling throttling{

      "hardware_slowdown", gpu.label(),
      "a hardware slowdown is throttling its clocks, for heat or for power",
      clock_cost(gpu, "Its clocks fall by up to half, and the other ranks wait for it."),
      formatted("{} {}", kCablingFix, kCoolingFix)};
  if (now.is_power_braked()) {
    throttling.code = "power_brake";
    throttling.what = "the power supply has engaged its power brake";
    if (!now.is_thermal_throttled()) throttling.fix = kCablingFix;
  } else if (now.is_thermal_throttled()) {
    throttling.code = "thermal_throttling";
    throttling.what = "it is throttled for heat";
    if (now.celsius) throttling.what += formatted(", at {} °C", *now.celsius);
    throttling.fix = kCoolingFix;
  }
  return throttling;
}

}  // namespace burnish::hardware
