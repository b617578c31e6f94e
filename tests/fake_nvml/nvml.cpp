// A fake NVML. FAKE_NVML lists its GPUs, such as "healthy hot", or names a driver error. It follows
// the documented contracts, and building it checks Burnish's declarations against nvml.h.

#include <nvml.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "burnish/hardware/nvml_api.h"

// NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's.
struct nvmlDevice_st {
  std::string kind;
  unsigned index = 0;
  unsigned milliwatts = 440'000, limit = 450'000, degrees = 72, megahertz = 2700;
  unsigned generation = 4, width = 16, busy = 100, links = 0;
  unsigned long long reasons = nvmlClocksEventReasonSwPowerCap, braked = 0;
};

namespace {

namespace ours = burnish::hardware::nvml;

template <class A, class B>
constexpr bool has_same_abi() {
  if constexpr (std::is_same_v<A, ours::Handle>) {
    return std::is_same_v<B, nvmlDevice_t>;
  } else if constexpr (std::is_pointer_v<A>) {
    return std::is_pointer_v<B> &&
           has_same_abi<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  } else {
    return sizeof(A) == sizeof(B) && std::is_class_v<A> == std::is_class_v<B> &&
           !std::is_pointer_v<B>;
  }
}

template <class... A, class... B>
constexpr bool matches(ours::Call<A...> call, nvmlReturn_t (* /*real*/)(B...),
                       std::string_view name) {
  return call.name == name && (has_same_abi<A, B>() && ...);
}

#define CHECK_CALL(call, real) static_assert(matches(ours::call, real, #real))
#define CHECK_FIELD(type, field, real, theirs) \
  static_assert(offsetof(ours::type, field) == offsetof(real, theirs))

CHECK_CALL(kInit, nvmlInit_v2);
CHECK_CALL(kShutdown, nvmlShutdown);
CHECK_CALL(kDriverVersion, nvmlSystemGetDriverVersion);
CHECK_CALL(kCount, nvmlDeviceGetCount_v2);
CHECK_CALL(kByIndex, nvmlDeviceGetHandleByIndex_v2);
CHECK_CALL(kName, nvmlDeviceGetName);
CHECK_CALL(kPci, nvmlDeviceGetPciInfo_v3);
CHECK_CALL(kMemory, nvmlDeviceGetMemoryInfo);
CHECK_CALL(kUtilization, nvmlDeviceGetUtilizationRates);
CHECK_CALL(kPower, nvmlDeviceGetPowerUsage);
CHECK_CALL(kPowerLimit, nvmlDeviceGetEnforcedPowerLimit);
CHECK_CALL(kDefaultPowerLimit, nvmlDeviceGetPowerManagementDefaultLimit);
CHECK_CALL(kTemperature, nvmlDeviceGetTemperatureV);
CHECK_CALL(kOldTemperature, nvmlDeviceGetTemperature);
CHECK_CALL(kReasons, nvmlDeviceGetCurrentClocksEventReasons);
CHECK_CALL(kOldReasons, nvmlDeviceGetCurrentClocksThrottleReasons);
CHECK_CALL(kThreshold, nvmlDeviceGetTemperatureThreshold);
CHECK_CALL(kClock, nvmlDeviceGetClockInfo);
CHECK_CALL(kMaxClock, nvmlDeviceGetMaxClockInfo);
CHECK_CALL(kFields, nvmlDeviceGetFieldValues);
CHECK_CALL(kGeneration, nvmlDeviceGetCurrPcieLinkGeneration);
CHECK_CALL(kSlotGeneration, nvmlDeviceGetMaxPcieLinkGeneration);
CHECK_CALL(kGpuGeneration, nvmlDeviceGetGpuMaxPcieLinkGeneration);
CHECK_CALL(kWidth, nvmlDeviceGetCurrPcieLinkWidth);
CHECK_CALL(kMaxWidth, nvmlDeviceGetMaxPcieLinkWidth);
CHECK_CALL(kAncestor, nvmlDeviceGetTopologyCommonAncestor);
CHECK_CALL(kLinkState, nvmlDeviceGetNvLinkState);
CHECK_CALL(kLinkEnd, nvmlDeviceGetNvLinkRemoteDeviceType);
CHECK_CALL(kLinkPci, nvmlDeviceGetNvLinkRemotePciInfo_v2);
CHECK_CALL(kCpus, nvmlDeviceGetCpuAffinity);
CHECK_CALL(kNodes, nvmlDeviceGetMemoryAffinity);
CHECK_FIELD(Memory, total, nvmlMemory_t, total);
CHECK_FIELD(Memory, used, nvmlMemory_t, used);
CHECK_FIELD(Utilization, gpu, nvmlUtilization_t, gpu);
CHECK_FIELD(Temperature, sensor, nvmlTemperature_t, sensorType);
CHECK_FIELD(Temperature, degrees, nvmlTemperature_t, temperature);
CHECK_FIELD(PciInfo, domain, nvmlPciInfo_t, domain);
CHECK_FIELD(PciInfo, bus, nvmlPciInfo_t, bus);
CHECK_FIELD(PciInfo, device, nvmlPciInfo_t, device);
CHECK_FIELD(FieldValue, field, nvmlFieldValue_t, fieldId);
CHECK_FIELD(FieldValue, status, nvmlFieldValue_t, nvmlReturn);
CHECK_FIELD(FieldValue, value, nvmlFieldValue_t, value);
static_assert(ours::Temperature{}.version == nvmlTemperature_v1);
static_assert(ours::Temperature{}.sensor == NVML_TEMPERATURE_GPU && NVML_FEATURE_ENABLED == 1);
static_assert(ours::kSuccess == NVML_SUCCESS && ours::kGpuIsLost == NVML_ERROR_GPU_IS_LOST);
static_assert(ours::kDriverNotLoaded == NVML_ERROR_DRIVER_NOT_LOADED);
static_assert(ours::kTextSize >= NVML_DEVICE_NAME_V2_BUFFER_SIZE);
static_assert(ours::kTextSize >= NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE);
static_assert(ours::kMaxLinks >= NVML_NVLINK_MAX_LINKS && ours::kSmClock == NVML_CLOCK_SM);
static_assert(ours::kSlowdownThreshold == NVML_TEMPERATURE_THRESHOLD_SLOWDOWN);
static_assert(ours::kOperatingThreshold == NVML_TEMPERATURE_THRESHOLD_GPU_MAX);
static_assert(ours::kSwitch == NVML_NVLINK_DEVICE_TYPE_SWITCH);
static_assert(ours::kNodeScope == NVML_AFFINITY_SCOPE_NODE);
static_assert(ours::kPowerBrakeField == NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN);
static_assert(ours::kSetClocks == nvmlClocksEventReasonApplicationsClocksSetting);
static_assert(ours::kHardwareSlowdown == nvmlClocksThrottleReasonHwSlowdown);
static_assert(ours::kSoftwareThermal == nvmlClocksEventReasonSwThermalSlowdown);
static_assert(ours::kHardwareThermal == nvmlClocksThrottleReasonHwThermalSlowdown);
static_assert(ours::kPowerBrake == nvmlClocksThrottleReasonHwPowerBrakeSlowdown);

std::vector<nvmlDevice_st> gpus;
int init_count = 0;

nvmlDevice_st make_gpu(const std::string& kind, unsigned index) {
  nvmlDevice_st gpu{kind, index};
  if (kind == "hot") {
    gpu.degrees = 89;
    gpu.megahertz = 1860;
    gpu.reasons = nvmlClocksEventReasonSwThermalSlowdown;
  } else if (kind == "limited") {
    gpu.milliwatts = gpu.limit = 250'000;
    gpu.megahertz = 2170;
  } else if (kind == "braked") {
    gpu.megahertz = 620;
    gpu.reasons = nvmlClocksThrottleReasonHwSlowdown | nvmlClocksThrottleReasonHwPowerBrakeSlowdown;
  } else if (kind == "starved") {
    gpu.milliwatts = 150'000;
    gpu.megahertz = 1240;
  } else if (kind == "idle") {
    gpu = {kind, index, 20'000, 450'000, 35, 210, 1, 16, 0, 0, nvmlClocksEventReasonGpuIdle};
  }
  if (kind == "warm" || kind == "older") gpu.degrees = 85;
  if (kind == "once-braked") gpu.braked = 2'500'000'000;
  if (kind == "narrow") gpu.width = 4;
  if (kind == "bridged") gpu.links = 4;
  if (kind == "switched") gpu.links = 18;
  if (kind == "nvlink-down") gpu.links = 16;
  return gpu;
}

/// Makes the checks that every device call documents, and then writes the result.
template <class T, class Read>
nvmlReturn_t reply(nvmlDevice_t gpu, T* out, const Read& read) {
  if (init_count == 0) return NVML_ERROR_UNINITIALIZED;
  if (gpu == nullptr || out == nullptr) return NVML_ERROR_INVALID_ARGUMENT;
  if (gpu->kind == "lost") return NVML_ERROR_GPU_IS_LOST;
  if (gpu->kind == "unsupported") return NVML_ERROR_NOT_SUPPORTED;
  *out = read();
  return NVML_SUCCESS;
}

nvmlReturn_t reply_text(const char* text, char* out, unsigned length) {
  if (init_count == 0) return NVML_ERROR_UNINITIALIZED;
  return std::snprintf(out, length, "%s", text) < static_cast<int>(length)
             ? NVML_SUCCESS
             : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlPciInfo_t pci_of(unsigned index) { return {.bus = 0x3a + index}; }
bool is_older(nvmlDevice_t gpu) { return gpu != nullptr && gpu->kind == "older"; }
unsigned node_of(nvmlDevice_t gpu) { return gpu->index / 2; }

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  const char* given = std::getenv("FAKE_NVML");
  const std::string kinds = given != nullptr ? given : "";
  if (kinds == "unloaded") return NVML_ERROR_DRIVER_NOT_LOADED;
  if (kinds == "mismatched") return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
  if (init_count++ > 0) return NVML_SUCCESS;
  std::istringstream words(kinds);
  for (std::string kind; words >> kind;) gpus.push_back(make_gpu(kind, gpus.size()));
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlShutdown() {
  if (init_count == 0) std::abort();
  if (--init_count == 0) gpus.clear();
  return NVML_SUCCESS;
}
const char* nvmlErrorString(nvmlReturn_t result) {
  if (result == NVML_ERROR_GPU_IS_LOST) return "GPU is lost";
  return result == NVML_ERROR_DRIVER_NOT_LOADED ? "Driver Not Loaded"
                                                : "Driver/library version mismatch";
}
nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  return reply_text("580.65.06", version, length);
}
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* deviceCount) {
  *deviceCount = gpus.size();
  return init_count > 0 ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  if (index >= gpus.size()) return NVML_ERROR_INVALID_ARGUMENT;
  *device = &gpus[index];
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t /*device*/, char* name, unsigned length) {
  return reply_text("Fake 4090", name, length);
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  return reply(device, pci, [&] { return pci_of(device->index); });
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return reply(device, memory, [] { return nvmlMemory_t{24ULL << 30, 23ULL << 30, 1ULL << 30}; });
}
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* utilization) {
  return reply(device, utilization, [&] { return nvmlUtilization_t{device->busy, 3}; });
}
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned* power) {
  return reply(device, power, [&] { return device->milliwatts; });
}
nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned* limit) {
  return reply(device, limit, [&] { return device->limit; });
}
nvmlReturn_t nvmlDeviceGetPowerManagementDefaultLimit(nvmlDevice_t device, unsigned* defaultLimit) {
  return reply(device, defaultLimit, [] { return 450'000U; });
}
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t* temperature) {
  if (is_older(device)) return NVML_ERROR_FUNCTION_NOT_FOUND;
  if (temperature->version != nvmlTemperature_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  return reply(device, &temperature->temperature,
               [&] { return static_cast<int>(device->degrees); });
}
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensorType,
                                      unsigned* temp) {
  if (sensorType != NVML_TEMPERATURE_GPU) return NVML_ERROR_INVALID_ARGUMENT;
  return reply(device, temp, [&] { return device->degrees; });
}
nvmlReturn_t nvmlDeviceGetTemperatureThreshold(nvmlDevice_t device,
                                               nvmlTemperatureThresholds_t thresholdType,
                                               unsigned* temp) {
  if (is_older(device)) return NVML_ERROR_NOT_SUPPORTED;
  return reply(device, temp,
               [&] { return thresholdType == NVML_TEMPERATURE_THRESHOLD_GPU_MAX ? 89U : 95U; });
}
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device,
                                                    unsigned long long* clocksEventReasons) {
  if (is_older(device)) return NVML_ERROR_FUNCTION_NOT_FOUND;
  return reply(device, clocksEventReasons, [&] { return device->reasons; });
}
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device,
                                                       unsigned long long* clocksThrottleReasons) {
  return reply(device, clocksThrottleReasons, [&] { return device->reasons; });
}
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned* clock) {
  return reply(device, clock, [&] { return type == NVML_CLOCK_SM ? device->megahertz : 1U; });
}
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned* clock) {
  return reply(device, clock, [&] { return type == NVML_CLOCK_SM ? 3100U : 1U; });
}
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int valuesCount,
                                      nvmlFieldValue_t* values) {
  // Each field has its own status, without which its value is meaningless.
  for (nvmlFieldValue_t* field = values; field < values + valuesCount; ++field) {
    field->value.ullVal = 7;
    const bool is_known =
        field->fieldId == NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN &&
        !is_older(device);
    field->nvmlReturn = is_known
                            ? reply(device, &field->value.ullVal, [&] { return device->braked; })
                            : NVML_ERROR_NOT_SUPPORTED;
  }
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t device, unsigned* currLinkGen) {
  return reply(device, currLinkGen,
               [&] { return device->kind == "old-slot" ? 2U : device->generation; });
}
nvmlReturn_t nvmlDeviceGetMaxPcieLinkGeneration(nvmlDevice_t device, unsigned* maxLinkGen) {
  return reply(device, maxLinkGen, [&] { return device->kind == "old-slot" ? 2U : 4U; });
}
nvmlReturn_t nvmlDeviceGetGpuMaxPcieLinkGeneration(nvmlDevice_t device,
                                                   unsigned* maxLinkGenDevice) {
  return reply(device, maxLinkGenDevice, [] { return 4U; });
}
nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned* currLinkWidth) {
  return reply(device, currLinkWidth, [&] { return device->width; });
}
nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned* maxLinkWidth) {
  return reply(device, maxLinkWidth, [] { return 16U; });
}
nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t device1, nvmlDevice_t device2,
                                                 nvmlGpuTopologyLevel_t* pathInfo) {
  return reply(device1, pathInfo, [&] {
    return node_of(device1) == node_of(device2) ? NVML_TOPOLOGY_HOSTBRIDGE : NVML_TOPOLOGY_SYSTEM;
  });
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link,
                                      nvmlEnableState_t* isActive) {
  if (link >= 18) return NVML_ERROR_INVALID_ARGUMENT;
  return reply(device, isActive,
               [&] { return link < device->links ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED; });
}
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned /*link*/,
                                                 nvmlIntNvLinkDeviceType_t* pNvLinkDeviceType) {
  return reply(device, pNvLinkDeviceType, [&] {
    return device->kind == "bridged" ? NVML_NVLINK_DEVICE_TYPE_GPU : NVML_NVLINK_DEVICE_TYPE_SWITCH;
  });
}
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned /*link*/,
                                                 nvmlPciInfo_t* pci) {
  return reply(device, pci, [&] { return pci_of(device->index ^ 1); });
}
nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned cpuSetSize,
                                      unsigned long* cpuSet) {
  std::fill_n(cpuSet, cpuSetSize, 0);
  return reply(device, cpuSet, [&] { return cpuSet[1] = 0xffffUL << 16 * node_of(device); });
}
nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned nodeSetSize,
                                         unsigned long* nodeSet, nvmlAffinityScope_t /*scope*/) {
  std::fill_n(nodeSet, nodeSetSize, 0);
  return reply(device, nodeSet, [&] { return 1UL << node_of(device); });
}
// NOLINTEND(readability-identifier-naming)
