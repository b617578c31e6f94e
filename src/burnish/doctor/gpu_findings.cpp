#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/doctor/findings.h"
#include "burnish/hardware/nvml_api.h"

namespace burnish::doctor {
namespace {

constexpr int kHealthyDegrees = 75;
constexpr int kUsualSlowdownDegrees = 84;
constexpr const char* kCabling =
    "Check the cables. A 6-pin PCIe cable gives 75 W, an 8-pin 150 W, and a 12-pin 500 to 600 W. "
    "Run one cable from the supply to each socket, never a split one, and use a supply that holds "
    "its voltage at peak load.";
constexpr const char* kCooling =
    "Clean the fans and fins, leave a gap beside the card, and bring in cooler air. 70 to 75 °C "
    "under load is healthy.";

std::string subject_of(const GpuInfo& card) { return formatted("GPU{}", card.index); }

/// What the card's clock says of the cost, or else `otherwise`.
std::string clock_cost(const GpuInfo& card, const std::string& otherwise) {
  const int now = card.sample.clock_mhz.value_or(0);
  const int most = card.max_clock_mhz.value_or(0);
  if (!card.sample.is_loaded() || now == 0 || now >= most) return otherwise;
  return formatted(
      "It runs at {} of {} MHz, which costs up to {:.0f}% of its speed, and the other ranks wait "
      "for it.",
      now, most, 100 - 100.0 * now / most);
}

void judge_power(const GpuInfo& card, Findings& findings) {
  const GpuSample& now = card.sample;
  const double limit = card.power_limit.value_or(0);
  const double usual = card.default_power_limit.value_or(0);
  const bool is_slow = now.clock_mhz.value_or(INT32_MAX) < 0.8 * card.max_clock_mhz.value_or(0);
  if (limit > 0 && limit < 0.97 * usual) {
    // Power goes with the clock times the square of the voltage, which follows the clock.
    const std::string guess = formatted("Expect it to be about {:.0f}% slower under load.",
                                        100 - 100 * std::cbrt(limit / usual));
    findings.push_back(
        {Finding::kWarning, "power_limit_lowered", subject_of(card),
         formatted("its power limit is {:.0f} W, down from {:.0f} W", limit, usual),
         clock_cost(card, guess),
         formatted("If that is not meant, run `sudo nvidia-smi -i {} -pl {:.0f}`. {}", card.index,
                   usual, kCabling)});
  } else if (now.is_loaded() && is_slow && (now.throttle_reasons & nvml::kSetClocks) != 0) {
    findings.push_back(
        {Finding::kWarning, "clocks_set", subject_of(card), "its clocks are set low",
         clock_cost(card, ""),
         formatted("Run `sudo nvidia-smi -i {} -rac`, and again with -rgc.", card.index)});
  } else if (now.is_loaded() && is_slow && !now.is_throttled() &&
             now.watts.value_or(limit) < 0.6 * limit) {
    findings.push_back(
        {Finding::kWarning, "power_short", subject_of(card),
         formatted("under load it draws {:.0f} of its {:.0f} W", now.watts.value_or(0), limit),
         clock_cost(card, ""), kCabling});
  }
  if (const double seconds = card.power_brake_seconds.value_or(0);
      seconds > 0 && !now.is_power_braked()) {
    findings.push_back({Finding::kWarning, "power_brake_earlier", subject_of(card),
                        formatted("the supply has braked it for {} since the driver started",
                                  format_duration(seconds)),
                        "Each time, its clocks fall by half or more.", kCabling});
  }
}

void judge_heat(const GpuInfo& card, Findings& findings) {
  const int degrees = card.sample.celsius.value_or(0);
  const int limit = card.slowdown_celsius.value_or(kUsualSlowdownDegrees);
  const bool is_near = degrees >= limit - 3;
  if (card.sample.is_thermal_throttled() || (!is_near && degrees <= kHealthyDegrees)) return;
  findings.push_back(
      {is_near ? Finding::kWarning : Finding::kNote, is_near ? "hot" : "warm", subject_of(card),
       card.slowdown_celsius
           ? formatted("it is at {} °C, and slows down from {} °C", degrees, limit)
           : formatted("it is at {} °C, and such cards slow down from 84 to 90 °C", degrees),
       "A long run gets hotter than this test, and then loses speed and wears the card.",
       kCooling});
}

/// In bytes a second, each way.
double pcie_bandwidth(int generation, int width) {
  return 0.246e9 * std::exp2(generation - 1) * width;
}

void judge_slot(const GpuInfo& card, Findings& findings) {
  const GpuSample& now = card.sample;
  const int most_generation = card.max_pcie_generation.value_or(0);
  const int most_width = card.max_pcie_width.value_or(0);
  // Only a busy card shows the generation that it can keep.
  const int generation =
      (now.is_loaded() ? now.pcie_generation : card.slot_pcie_generation).value_or(most_generation);
  const int width = now.pcie_width.value_or(most_width);
  const bool is_narrow = width < most_width;
  if (most_generation == 0 || most_width == 0 || (!is_narrow && generation >= most_generation))
    return;
  const double own = pcie_bandwidth(generation, width);
  const double most = pcie_bandwidth(most_generation, most_width);
  findings.push_back(
      {is_narrow || own < most / 3 ? Finding::kWarning : Finding::kNote,
       is_narrow ? "narrow_link" : "old_link", subject_of(card),
       formatted("its PCIe link is generation {} x{}, but the card can do generation {} x{}",
                 generation, width, most_generation, most_width),
       formatted(
           "That is {}/s in place of {}/s. Offloading, and without NVLink all traffic between "
           "GPUs, takes {:.0f} times as long.",
           format_bytes(own), format_bytes(most), most / own),
       is_narrow ? "Seat it again, in a slot with all its lanes wired. Take out any riser, and see "
                   "whether a drive shares the slot's lanes."
                 : "Set the slot's generation to its highest in the firmware, and take out any "
                   "riser. The board may have no faster slot."});
}

}  // namespace

std::optional<Finding> throttling_of(const GpuInfo& card) {
  const GpuSample& now = card.sample;
  if (!now.is_throttled()) return {};
  Finding finding{
      Finding::kProblem,
      "hardware_slowdown",
      subject_of(card),
      "its hardware is holding the clocks down, for heat or for power",
      clock_cost(card, "Its clocks fall by up to half, and the other ranks wait for it."),
      formatted("{} {}", kCabling, kCooling)};
  if (now.is_power_braked()) {
    finding.code = "power_brake";
    finding.what = "the power supply is braking it";
    if (!now.is_thermal_throttled()) finding.fix = kCabling;
  } else if (now.is_thermal_throttled()) {
    finding.code = "thermal_throttling";
    finding.what = "it is throttled for heat";
    if (now.celsius) finding.what += formatted(", at {} °C", *now.celsius);
    finding.fix = kCooling;
  }
  return finding;
}

void diagnose(const GpuInfo& card, Findings& findings) {
  if (!card.error.empty()) {
    findings.push_back(
        {Finding::kProblem, "gpu_lost", subject_of(card), "it does not answer: " + card.error,
         "No run can use it.",
         formatted("Look for Xid in `dmesg`, and restart the machine. {}", kCabling)});
    return;
  }
  if (auto slowdown = throttling_of(card)) findings.push_back(*std::move(slowdown));
  judge_power(card, findings);
  judge_heat(card, findings);
  judge_slot(card, findings);
}

void diagnose(std::span<const GpuInfo> cards, Findings& findings) {
  for (const GpuInfo& card : cards) {
    double best = 0;
    for (const GpuInfo& other : cards) {
      if (other.name == card.name) best = std::max(best, other.matmul_flops.value_or(0));
    }
    if (!card.matmul_flops || *card.matmul_flops >= 0.9 * best) continue;
    findings.push_back({Finding::kWarning, "slow_card", subject_of(card),
                        formatted("it multiplies at {}, where its like reach {}",
                                  format_flops(*card.matmul_flops), format_flops(best)),
                        formatted("All ranks keep its pace, and lose {:.0f}%.",
                                  100 - 100 * *card.matmul_flops / best),
                        "Compare its power and temperature with theirs, or leave it out of "
                        "CUDA_VISIBLE_DEVICES."});
  }
}

}  // namespace burnish::doctor
