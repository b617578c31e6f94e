#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/doctor/findings.h"
#include "burnish/hardware/nvml_api.h"
#include "burnish/hardware/throttling.h"

namespace burnish::doctor {
namespace {

constexpr int kHealthyCelsius = 75;
constexpr int kDefaultSlowdownCelsius = 84;

void diagnose_power(const hardware::GpuInfo& gpu, Findings& findings) {
  const hardware::GpuSample& now = gpu.sample;
  const double limit = gpu.power_limit.value_or(0);
  const double default_limit = gpu.default_power_limit.value_or(0);
  const bool is_slow = now.clock_mhz.value_or(INT32_MAX) < 0.8 * gpu.max_clock_mhz.value_or(0);
  if (limit > 0 && limit < 0.97 * default_limit) {
    // Power scales with the clock times the voltage squared, and the voltage follows the clock.
    const std::string guess = formatted("Expect it to be about {:.0f}% slower under load.",
                                        100 - 100 * std::cbrt(limit / default_limit));
    findings.push_back(
        {Finding::kWarning, "power_limit_lowered", gpu.label(),
         formatted("its power limit is {:.0f} W, down from {:.0f} W", limit, default_limit),
         hardware::clock_cost(gpu, guess),
         formatted("If that is not intended, run `sudo nvidia-smi -i {} -pl {:.0f}`. {}", gpu.index,
                   default_limit, hardware::kCablingFix)});
  } else if (now.is_loaded() && is_slow &&
             (now.throttle_reasons & hardware::nvml::kSetClocks) != 0) {
    findings.push_back(
        {Finding::kWarning, "clocks_set", gpu.label(), "its clocks are set low",
         hardware::clock_cost(gpu, ""),
         formatted("Run `sudo nvidia-smi -i {} -rac`, and again with -rgc.", gpu.index)});
  } else if (now.is_loaded() && is_slow && !now.is_throttled() &&
             now.watts.value_or(limit) < 0.6 * limit) {
    findings.push_back(
        {Finding::kWarning, "power_short", gpu.label(),
         formatted("under load it draws {:.0f} of its {:.0f} W", now.watts.value_or(0), limit),
         hardware::clock_cost(gpu, ""), hardware::kCablingFix});
  }
  if (const double seconds = gpu.power_brake_seconds.value_or(0);
      seconds > 0 && !now.is_power_braked()) {
    findings.push_back(
        {Finding::kWarning, "power_brake_earlier", gpu.label(),
         formatted("the power brake has been engaged for {} since the driver started",
                   format_duration(seconds)),
         "Each time, its clocks fall by half or more.", hardware::kCablingFix});
  }
}

void diagnose_temperature(const hardware::GpuInfo& gpu, Findings& findings) {
  const int celsius = gpu.sample.celsius.value_or(0);
  const int limit = gpu.slowdown_celsius.value_or(kDefaultSlowdownCelsius);
  const bool is_near = celsius >= limit - 3;
  if (gpu.sample.is_thermal_throttled() || (!is_near && celsius <= kHealthyCelsius)) return;
  findings.push_back(
      {is_near ? Finding::kWarning : Finding::kNote, is_near ? "hot" : "warm", gpu.label(),
       gpu.slowdown_celsius
           ? formatted("it is at {} °C, and slows down from {} °C", celsius, limit)
           : formatted("it is at {} °C, and such GPUs slow down from 84 to 90 °C", celsius),
       "A long run gets hotter than this test, and then loses speed and wears the GPU.",
       hardware::kCoolingFix});
}

/// In bytes per second, each way.
double pcie_bandwidth(int generation, int width) {
  return 0.246e9 * std::exp2(generation - 1) * width;
}

void diagnose_pcie(const hardware::GpuInfo& gpu, Findings& findings) {
  const hardware::GpuSample& now = gpu.sample;
  const int max_generation = gpu.max_pcie_generation.value_or(0);
  const int max_width = gpu.max_pcie_width.value_or(0);
  // Only a busy GPU shows the generation that it can sustain.
  const int generation =
      (now.is_loaded() ? now.pcie_generation : gpu.slot_pcie_generation).value_or(max_generation);
  const int width = now.pcie_width.value_or(max_width);
  const bool is_narrow = width < max_width;
  if (max_generation == 0 || max_width == 0 || (!is_narrow && generation >= max_generation)) return;
  const double actual = pcie_bandwidth(generation, width);
  const double possible = pcie_bandwidth(max_generation, max_width);
  findings.push_back(
      {is_narrow || actual < possible / 3 ? Finding::kWarning : Finding::kNote,
       is_narrow ? "narrow_link" : "old_link", gpu.label(),
       formatted("its PCIe link is generation {} x{}, but the GPU supports generation {} x{}",
                 generation, width, max_generation, max_width),
       formatted(
           "That is {}/s in place of {}/s. Offloading, and without NVLink all traffic between "
           "GPUs, takes {:.0f} times as long.",
           format_bytes(actual), format_bytes(possible), possible / actual),
       is_narrow ? "Reseat it, in a slot with all its lanes wired. Remove any riser, and see "
                   "whether a drive shares the slot's lanes."
                 : "Set the slot's generation to its highest in the firmware, and remove any "
                   "riser. The board may have no faster slot."});
}

}  // namespace

void diagnose(const hardware::GpuInfo& gpu, Findings& findings) {
  if (!gpu.error.empty()) {
    findings.push_back(
        {Finding::kProblem, "gpu_lost", gpu.label(), "it does not respond: " + gpu.error,
         "No run can use it.",
         formatted("Look for Xid in `dmesg`, and restart the machine. {}", hardware::kCablingFix)});
    return;
  }
  if (const auto throttling = hardware::throttling_of(gpu)) {
    findings.push_back({Finding::kProblem, throttling->code, throttling->subject, throttling->what,
                        throttling->cost, throttling->fix});
  }
  diagnose_power(gpu, findings);
  diagnose_temperature(gpu, findings);
  diagnose_pcie(gpu, findings);
}

void diagnose(std::span<const hardware::GpuInfo> gpus, Findings& findings) {
  for (const hardware::GpuInfo& gpu : gpus) {
    double best = 0;
    for (const hardware::GpuInfo& other : gpus) {
      if (other.name == gpu.name) best = std::max(best, other.matmul_flops.value_or(0));
    }
    if (!gpu.matmul_flops || *gpu.matmul_flops >= 0.9 * best) continue;
    findings.push_back({Finding::kWarning, "slow_gpu", gpu.label(),
                        formatted("its GEMMs reach {}, where GPUs of the same model reach {}",
                                  format_flops(*gpu.matmul_flops), format_flops(best)),
                        formatted("All ranks wait for this straggler, and lose {:.0f}%.",
                                  100 - 100 * *gpu.matmul_flops / best),
                        "Compare its power and temperature with theirs, or leave it out of "
                        "CUDA_VISIBLE_DEVICES."});
  }
}

}  // namespace burnish::doctor
