#include "burnish/hardware/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <map>

#include "burnish/core/error.h"
#include "burnish/hardware/nvml_api.h"

namespace burnish::hardware {
namespace {

template <class... Args>
std::optional<nvml::Status> call_in(void* library, const char* name, Args... args) {
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) return {};
  return reinterpret_cast<nvml::Status (*)(Args...)>(symbol)(args...);
}

std::string bus_in(const nvml::PciInfo& pci) {
  return formatted("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
}

/// Asks the CUDA driver, which torch has already initialized.
std::string cuda_bus(int ordinal) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  int device = 0;
  std::array<char, 32> text{};
  const bool found =
      call_in(library, "cuDeviceGet", &device, ordinal) == 0 &&
      call_in(library, "cuDeviceGetPCIBusId", text.data(), int{text.size()} - 1, device) == 0;
  if (library != nullptr) dlclose(library);
  std::string bus = found ? text.data() : "";
  std::ranges::transform(bus, bus.begin(), [](unsigned char c) { return std::tolower(c); });
  return bus;
}

using Bits = std::array<uint64_t, 16>;

/// Such as "0-15,32-47".
std::string ranges_in(const Bits& bits) {
  const auto has = [&](size_t i) {
    return i < 64 * bits.size() && (bits[i / 64] >> i % 64 & 1) != 0;
  };
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < 64 * bits.size(); first = ++last) {
    if (!has(first)) continue;
    while (has(last + 1)) ++last;
    ranges.push_back(first == last ? formatted("{}", first) : formatted("{}-{}", first, last));
  }
  return joined(ranges, ",");
}

template <class T, class Pick>
void keep(std::optional<T>& kept, const std::optional<T>& other, const Pick& pick) {
  if (other) kept = kept ? pick(*kept, *other) : *other;
}

}  // namespace

bool GpuSample::is_thermal_throttled() const {
  return (throttle_reasons & (nvml::kSoftwareThermal | nvml::kHardwareThermal)) != 0;
}

bool GpuSample::is_power_braked() const { return (throttle_reasons & nvml::kPowerBrake) != 0; }

bool GpuSample::is_throttled() const {
  return is_thermal_throttled() || is_power_braked() ||
         (throttle_reasons & nvml::kHardwareSlowdown) != 0;
}

void GpuSample::keep_worst(const GpuSample& later) {
  const uint64_t all = throttle_reasons | later.throttle_reasons;
  if (later.is_loaded() && !is_loaded()) *this = later;
  throttle_reasons = all;
  keep(celsius, later.celsius, std::ranges::max);
  if (is_loaded() && !later.is_loaded()) return;
  keep(watts, later.watts, std::ranges::max);
  keep(clock_mhz, later.clock_mhz, std::ranges::min);
  keep(pcie_generation, later.pcie_generation, std::ranges::max);
  keep(pcie_width, later.pcie_width, std::ranges::max);
}

class Nvml::Library {
 public:
  // It stays loaded, since its own threads may outlast a shutdown.
  Library()
      : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE)),
        started_(status(nvml::kInit)) {}
  ~Library() {
    if (started_ == nvml::kSuccess) static_cast<void>(status(nvml::kShutdown));
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  [[nodiscard]] std::optional<nvml::Status> started() const { return started_; }

  /// Unset if the driver lacks the call.
  template <class... Args>
  [[nodiscard]] std::optional<nvml::Status> status(nvml::Call<Args...> call,
                                                   std::type_identity_t<Args>... args) const {
    return call_in(library_, call.name, args...);
  }
  template <class... Args>
  [[nodiscard]] bool succeeds(nvml::Call<Args...> call, std::type_identity_t<Args>... args) const {
    return status(call, args...) == nvml::kSuccess;
  }
  /// For a call whose last argument receives the result.
  template <class T, class... Args, class... Given>
  [[nodiscard]] std::optional<T> query(nvml::Call<Args...> call, Given... given) const {
    T value{};
    return succeeds(call, given..., &value) ? std::optional(value) : std::nullopt;
  }
  template <class... Args, class... Given>
  [[nodiscard]] std::optional<int> number(nvml::Call<Args...> call, Given... given) const {
    const auto value = query<unsigned>(call, given...);
    return value > 0U ? std::optional(static_cast<int>(value.value_or(0))) : std::nullopt;
  }
  template <class... Args, class... Given>
  [[nodiscard]] std::string text(nvml::Call<Args...> call, Given... given) const {
    std::array<char, nvml::kTextSize + 1> buffer{};
    return succeeds(call, given..., buffer.data(), nvml::kTextSize) ? buffer.data() : "";
  }
  [[nodiscard]] std::optional<double> watts(nvml::Number call, nvml::Handle gpu) const {
    const auto milliwatts = number(call, gpu);
    return milliwatts ? std::optional(*milliwatts / 1000.0) : std::nullopt;
  }
  /// Null for a GPU that does not respond. Every call rejects a null handle.
  [[nodiscard]] nvml::Handle handle(int index) const {
    return query<nvml::Handle>(nvml::kByIndex, index).value_or(nullptr);
  }
  [[nodiscard]] std::string bus(int index) const {
    const auto pci = query<nvml::PciInfo>(nvml::kPci, handle(index));
    return pci ? bus_in(*pci) : "";
  }
  [[nodiscard]] std::string explain(nvml::Status status) const {
    void* symbol = dlsym(library_, nvml::kErrorString);
    return symbol != nullptr ? reinterpret_cast<const char* (*)(nvml::Status)>(symbol)(status)
                             : formatted("error {}", status);
  }

  /// A GPU's active NVLinks, counted by the remote PCI bus id, or by "switch".
  [[nodiscard]] std::map<std::string, int> links(int index) const {
    std::map<std::string, int> ends;
    const nvml::Handle gpu = handle(index);
    for (unsigned link = 0; link < nvml::kMaxLinks; ++link) {
      if (query<int>(nvml::kLinkState, gpu, link) != 1) continue;
      if (query<int>(nvml::kLinkEnd, gpu, link) == nvml::kSwitch) {
        ++ends["switch"];
      } else if (const auto pci = query<nvml::PciInfo>(nvml::kLinkPci, gpu, link)) {
        ++ends[bus_in(*pci)];
      }
    }
    return ends;
  }

 private:
  void* library_;
  std::optional<nvml::Status> started_;
};

Nvml::Nvml(std::filesystem::path root)
    : root_(std::move(root)), library_(std::make_shared<Library>()) {
  const auto started = library_->started();
  if (started == nvml::kSuccess) count_ = library_->number(nvml::kCount).value_or(0);
  if (count_ > 0) return;
  is_broken_ = started && started != nvml::kSuccess && started != nvml::kDriverNotLoaded;
  unavailable_reason_ = !started ? "NVIDIA's driver is not installed"
                        : started == nvml::kSuccess
                            ? "NVIDIA's driver sees no GPU"
                            : "NVML reports: " + library_->explain(*started);
}

std::string Nvml::driver() const { return library_->text(nvml::kDriverVersion); }

GpuInfo Nvml::info(int index) const {
  const Library& library = *library_;
  GpuInfo gpu{.index = index};
  nvml::Handle handle = nullptr;
  nvml::Memory memory{};
  nvml::Status status = library.status(nvml::kByIndex, index, &handle).value_or(nvml::kSuccess);
  if (status == nvml::kSuccess &&
      library.status(nvml::kMemory, handle, &memory) == nvml::kGpuIsLost)
    status = nvml::kGpuIsLost;
  if (status != nvml::kSuccess) {
    gpu.error = library.explain(status);
    return gpu;
  }
  gpu.name = library.text(nvml::kName, handle);
  gpu.pci_bus_id = library.bus(index);
  if (memory.total > 0) {
    gpu.memory_bytes = static_cast<int64_t>(memory.total);
    gpu.used_bytes = static_cast<int64_t>(memory.used);
  }
  gpu.power_limit = library.watts(nvml::kPowerLimit, handle);
  gpu.default_power_limit = library.watts(nvml::kDefaultPowerLimit, handle);
  nvml::FieldValue brake{.field = nvml::kPowerBrakeField};
  if (library.succeeds(nvml::kFields, handle, 1, &brake) && brake.status == nvml::kSuccess)
    gpu.power_brake_seconds = static_cast<double>(brake.value) / 1e9;
  // The driver lowers the clocks at the first of these, and the hardware halves them at the second.
  for (const int threshold : {nvml::kOperatingThreshold, nvml::kSlowdownThreshold})
    keep(gpu.slowdown_celsius, library.number(nvml::kThreshold, handle, threshold),
         std::ranges::min);
  gpu.max_clock_mhz = library.number(nvml::kMaxClock, handle, nvml::kSmClock);
  gpu.max_pcie_generation = gpu.slot_pcie_generation =
      library.number(nvml::kSlotGeneration, handle);
  keep(gpu.max_pcie_generation, library.number(nvml::kGpuGeneration, handle), std::ranges::max);
  // NVML's maximum may be the slot's. sysfs has the GPU's own, or 255 if unknown.
  gpu.max_pcie_width = library.number(nvml::kMaxWidth, handle);
  int lanes = 0;
  std::ifstream(root_ / "sys/bus/pci/devices" / gpu.pci_bus_id / "max_link_width") >> lanes;
  if (lanes > 0 && lanes <= 16) keep(gpu.max_pcie_width, std::optional(lanes), std::ranges::max);
  gpu.sample = sample(index);
  return gpu;
}

GpuSample Nvml::sample(int index) const {
  const Library& library = *library_;
  const nvml::Handle handle = library.handle(index);
  GpuSample now{.watts = library.watts(nvml::kPower, handle),
                .clock_mhz = library.number(nvml::kClock, handle, nvml::kSmClock),
                .pcie_generation = library.number(nvml::kGeneration, handle),
                .pcie_width = library.number(nvml::kWidth, handle)};
  const auto temperature = library.query<nvml::Temperature>(nvml::kTemperature, handle);
  now.celsius =
      temperature ? temperature->degrees : library.number(nvml::kOldTemperature, handle, 0);
  if (const auto rates = library.query<nvml::Utilization>(nvml::kUtilization, handle))
    now.utilization = static_cast<int>(rates->gpu);
  const auto reasons = library.query<uint64_t>(nvml::kReasons, handle);
  now.throttle_reasons =
      reasons ? *reasons : library.query<uint64_t>(nvml::kOldReasons, handle).value_or(0);
  return now;
}

std::string Nvml::link_between(int a, int b) const {
  auto links_a = library_->links(a);
  auto links_b = library_->links(b);
  const int count = links_a[library_->bus(b)] + std::min(links_a["switch"], links_b["switch"]);
  if (count > 0) return formatted("NV{}", count);
  const auto level =
      library_->query<int>(nvml::kAncestor, library_->handle(a), library_->handle(b));
  // NVML counts these in tens.
  constexpr std::array kPaths{"PIX", "PIX", "PXB", "PHB", "NODE", "SYS"};
  return level ? kPaths.at(std::clamp(*level / 10, 0, 5)) : "N/A";
}

Topology Nvml::topology() const {
  Topology all;
  for (int index = 0; index < count_; ++index) {
    Bits cpus{};
    Bits nodes{};
    const nvml::Handle handle = library_->handle(index);
    const bool has_cpus = library_->succeeds(nvml::kCpus, handle, cpus.size(), cpus.data());
    const bool has_nodes =
        library_->succeeds(nvml::kNodes, handle, nodes.size(), nodes.data(), nvml::kNodeScope);
    all.devices.push_back({formatted("GPU{}", index), "", has_cpus ? ranges_in(cpus) : "",
                           has_nodes ? ranges_in(nodes) : ""});
    std::vector<std::string>& row = all.paths.emplace_back();
    for (int other = 0; other < count_; ++other) {
      row.push_back(other < index    ? all.paths[other][index]
                    : other == index ? "X"
                                     : link_between(index, other));
    }
  }
  return all;
}

std::optional<int> Nvml::index_of(at::Device device) const {
  if (!device.is_cuda() || count_ == 0) return {};
  const std::string bus = cuda_bus(std::max<int>(device.index(), 0));
  for (int index = 0; !bus.empty() && index < count_; ++index) {
    const std::string candidate = library_->bus(index);
    if (!candidate.empty() && bus.ends_with(candidate)) return index;
  }
  return {};
}

}  // namespace burnish::hardware
