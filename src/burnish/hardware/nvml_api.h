#pragma once

#include <array>
#include <cstdint>

/// The part of NVML's C interface that is used, so that a build needs no NVIDIA header. The tests
/// check each name, signature, layout and number against nvml.h.
namespace burnish::hardware::nvml {

using Handle = struct Device*;
using Status = int;
constexpr Status kSuccess = 0;
constexpr Status kDriverNotLoaded = 9;
constexpr Status kGpuIsLost = 15;

constexpr unsigned kTextSize = 96;
constexpr unsigned kMaxLinks = 36;
constexpr int kSmClock = 1;
constexpr int kSlowdownThreshold = 1;
constexpr int kOperatingThreshold = 3;
constexpr int kSwitch = 2;
constexpr unsigned kNodeScope = 0;
constexpr unsigned kPowerBrakeField = 271;  // in nanoseconds

// Throttle reasons.
constexpr uint64_t kSetClocks = 0x2;
constexpr uint64_t kHardwareSlowdown = 0x8;
constexpr uint64_t kSoftwareThermal = 0x20;
constexpr uint64_t kHardwareThermal = 0x40;
constexpr uint64_t kPowerBrake = 0x80;

struct Memory {
  uint64_t total, free, used;
};
struct Utilization {
  unsigned gpu, memory;
};
struct Temperature {
  unsigned version = 12 | 1U << 24;  // its size, and its revision
  int sensor = 0;
  int degrees = 0;
};
struct PciInfo {
  std::array<char, 16> legacy_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> id;
};
struct FieldValue {
  unsigned field, scope;
  int64_t timestamp, latency;
  int type;
  Status status;
  uint64_t value;
};

template <class... Args>
struct Call {
  const char* name;
};
using Number = Call<Handle, unsigned*>;

constexpr Call<> kInit{"nvmlInit_v2"};
constexpr Call<> kShutdown{"nvmlShutdown"};
constexpr const char* kErrorString = "nvmlErrorString";
constexpr Call<char*, unsigned> kDriverVersion{"nvmlSystemGetDriverVersion"};
constexpr Call<unsigned*> kCount{"nvmlDeviceGetCount_v2"};
constexpr Call<unsigned, Handle*> kByIndex{"nvmlDeviceGetHandleByIndex_v2"};
constexpr Call<Handle, char*, unsigned> kName{"nvmlDeviceGetName"};
constexpr Call<Handle, PciInfo*> kPci{"nvmlDeviceGetPciInfo_v3"};
constexpr Call<Handle, Memory*> kMemory{"nvmlDeviceGetMemoryInfo"};
constexpr Call<Handle, Utilization*> kUtilization{"nvmlDeviceGetUtilizationRates"};
// In milliwatts.
constexpr Number kPower{"nvmlDeviceGetPowerUsage"};
constexpr Number kPowerLimit{"nvmlDeviceGetEnforcedPowerLimit"};
constexpr Number kDefaultPowerLimit{"nvmlDeviceGetPowerManagementDefaultLimit"};
// Each of these two has an older name, which is all that older drivers know.
constexpr Call<Handle, Temperature*> kTemperature{"nvmlDeviceGetTemperatureV"};
constexpr Call<Handle, int, unsigned*> kOldTemperature{"nvmlDeviceGetTemperature"};
constexpr Call<Handle, uint64_t*> kReasons{"nvmlDeviceGetCurrentClocksEventReasons"};
constexpr Call<Handle, uint64_t*> kOldReasons{"nvmlDeviceGetCurrentClocksThrottleReasons"};
constexpr Call<Handle, int, unsigned*> kThreshold{"nvmlDeviceGetTemperatureThreshold"};
constexpr Call<Handle, int, unsigned*> kClock{"nvmlDeviceGetClockInfo"};
constexpr Call<Handle, int, unsigned*> kMaxClock{"nvmlDeviceGetMaxClockInfo"};
constexpr Call<Handle, int, FieldValue*> kFields{"nvmlDeviceGetFieldValues"};
constexpr Number kGeneration{"nvmlDeviceGetCurrPcieLinkGeneration"};
constexpr Number kSlotGeneration{"nvmlDeviceGetMaxPcieLinkGeneration"};
constexpr Number kGpuGeneration{"nvmlDeviceGetGpuMaxPcieLinkGeneration"};
constexpr Number kWidth{"nvmlDeviceGetCurrPcieLinkWidth"};
constexpr Number kMaxWidth{"nvmlDeviceGetMaxPcieLinkWidth"};
constexpr Call<Handle, Handle, int*> kAncestor{"nvmlDeviceGetTopologyCommonAncestor"};
constexpr Call<Handle, unsigned, int*> kLinkState{"nvmlDeviceGetNvLinkState"};
constexpr Call<Handle, unsigned, int*> kLinkEnd{"nvmlDeviceGetNvLinkRemoteDeviceType"};
constexpr Call<Handle, unsigned, PciInfo*> kLinkPci{"nvmlDeviceGetNvLinkRemotePciInfo_v2"};
constexpr Call<Handle, unsigned, uint64_t*> kCpus{"nvmlDeviceGetCpuAffinity"};
constexpr Call<Handle, unsigned, uint64_t*, unsigned> kNodes{"nvmlDeviceGetMemoryAffinity"};

}  // namespace burnish::hardware::nvml
