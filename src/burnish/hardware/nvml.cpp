#include "burnish/hardware/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <map>

#include "burnish/core/error.h"
#include "burnish/hardware/nvml_api.h"

namespace burnish::doctor {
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

/// From CUDA's driver, which torch has already started.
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
void keep(std::optional<T>& own, const std::optional<T>& other, const Pick& pick) {
  if (other) own = own ? pick(*own, *other) : *other;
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
  [[nodiscard]] bool works(nvml::Call<Args...> call, std::type_identity_t<Args>... args) const {
    return status(call, args...) == nvml::kSuccess;
  }
  /// For a call that ends with the place for its result.
  template <class T, class... Args, class... Given>
  [[nodiscard]] std::optional<T> ask(nvml::Call<Args...> call, Given... given) const {
    T value{};
    return works(call, given..., &value) ? std::optional(value) : std::nullopt;
  }
  template <class... Args, class... Given>
  [[nodiscard]] std::optional<int> number(nvml::Call<Args...> call, Given... given) const {
    const auto value = ask<unsigned>(call, given...);
    return value > 0U ? std::optional(static_cast<int>(value.value_or(0))) : std::nullopt;
  }
  template <class... Args, class... Given>
  [[nodiscard]] std::string text(nvml::Call<Args...> call, Given... given) const {
    std::array<char, nvml::kTextSize + 1> buffer{};
    return works(call, given..., buffer.data(), nvml::kTextSize) ? buffer.data() : "";
  }
  [[nodiscard]] std::optional<double> watts(nvml::Number call, nvml::Handle card) const {
    const auto milliwatts = number(call, card);
    return milliwatts ? std::optional(*milliwatts / 1000.0) : std::nullopt;
  }
  /// Null for a card that does not answer, which every call then refuses.
  [[nodiscard]] nvml::Handle handle(int index) const {
    return ask<nvml::Handle>(nvml::kByIndex, index).value_or(nullptr);
  }
  [[nodiscard]] std::string bus(int index) const {
    const auto pci = ask<nvml::PciInfo>(nvml::kPci, handle(index));
    return pci ? bus_in(*pci) : "";
  }
  [[nodiscard]] std::string explain(nvml::Status status) const {
    void* symbol = dlsym(library_, nvml::kErrorString);
    return symbol != nullptr ? reinterpret_cast<const char* (*)(nvml::Status)>(symbol)(status)
                             : formatted("error {}", status);
  }

  /// The active NVLinks of a card, by the bus at their far end, or by "switch".
  [[nodiscard]] std::map<std::string, int> links(int index) const {
    std::map<std::string, int> ends;
    const nvml::Handle card = handle(index);
    for (unsigned link = 0; link < nvml::kMaxLinks; ++link) {
      if (ask<int>(nvml::kLinkState, card, link) != 1) continue;
      if (ask<int>(nvml::kLinkEnd, card, link) == nvml::kSwitch) {
        ++ends["switch"];
      } else if (const auto pci = ask<nvml::PciInfo>(nvml::kLinkPci, card, link)) {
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
  unavailable_reason_ = !started                    ? "NVIDIA's driver is not installed"
                        : started == nvml::kSuccess ? "NVIDIA's driver sees no GPU"
                                                    : "NVML says: " + library_->explain(*started);
}

std::string Nvml::driver() const { return library_->text(nvml::kDriverVersion); }

GpuInfo Nvml::info(int index) const {
  const Library& from = *library_;
  GpuInfo card{.index = index};
  nvml::Handle own = nullptr;
  nvml::Memory memory{};
  nvml::Status status = from.status(nvml::kByIndex, index, &own).value_or(nvml::kSuccess);
  if (status == nvml::kSuccess && from.status(nvml::kMemory, own, &memory) == nvml::kGpuIsLost)
    status = nvml::kGpuIsLost;
  if (status != nvml::kSuccess) {
    card.error = from.explain(status);
    return card;
  }
  card.name = from.text(nvml::kName, own);
  card.pci_bus_id = from.bus(index);
  if (memory.total > 0) {
    card.memory_bytes = static_cast<int64_t>(memory.total);
    card.used_bytes = static_cast<int64_t>(memory.used);
  }
  card.power_limit = from.watts(nvml::kPowerLimit, own);
  card.default_power_limit = from.watts(nvml::kDefaultPowerLimit, own);
  nvml::FieldValue brake{.field = nvml::kPowerBrakeField};
  if (from.works(nvml::kFields, own, 1, &brake) && brake.status == nvml::kSuccess)
    card.power_brake_seconds = static_cast<double>(brake.value) / 1e9;
  // The driver lowers the clocks at the first of these, and the hardware halves them at the second.
  for (const int threshold : {nvml::kOperatingThreshold, nvml::kSlowdownThreshold})
    keep(card.slowdown_celsius, from.number(nvml::kThreshold, own, threshold), std::ranges::min);
  card.max_clock_mhz = from.number(nvml::kMaxClock, own, nvml::kSmClock);
  card.max_pcie_generation = card.slot_pcie_generation = from.number(nvml::kSlotGeneration, own);
  keep(card.max_pcie_generation, from.number(nvml::kGpuGeneration, own), std::ranges::max);
  // NVML's widest may be no more than the slot's. Linux knows the card's own, or says 255.
  card.max_pcie_width = from.number(nvml::kMaxWidth, own);
  int lanes = 0;
  std::ifstream(root_ / "sys/bus/pci/devices" / card.pci_bus_id / "max_link_width") >> lanes;
  if (lanes > 0 && lanes <= 16) keep(card.max_pcie_width, std::optional(lanes), std::ranges::max);
  card.sample = sample(index);
  return card;
}

GpuSample Nvml::sample(int index) const {
  const Library& from = *library_;
  const nvml::Handle own = from.handle(index);
  GpuSample now{.watts = from.watts(nvml::kPower, own),
                .clock_mhz = from.number(nvml::kClock, own, nvml::kSmClock),
                .pcie_generation = from.number(nvml::kGeneration, own),
                .pcie_width = from.number(nvml::kWidth, own)};
  const auto temperature = from.ask<nvml::Temperature>(nvml::kTemperature, own);
  now.celsius = temperature ? temperature->degrees : from.number(nvml::kOldTemperature, own, 0);
  if (const auto use = from.ask<nvml::Utilization>(nvml::kUtilization, own))
    now.utilization = static_cast<int>(use->gpu);
  const auto reasons = from.ask<uint64_t>(nvml::kReasons, own);
  now.throttle_reasons =
      reasons ? *reasons : from.ask<uint64_t>(nvml::kOldReasons, own).value_or(0);
  return now;
}

std::string Nvml::link_between(int a, int b) const {
  auto near = library_->links(a);
  auto far = library_->links(b);
  const int count = near[library_->bus(b)] + std::min(near["switch"], far["switch"]);
  if (count > 0) return formatted("NV{}", count);
  const auto level = library_->ask<int>(nvml::kAncestor, library_->handle(a), library_->handle(b));
  // NVML counts these in tens.
  constexpr std::array kPaths{"PIX", "PIX", "PXB", "PHB", "NODE", "SYS"};
  return level ? kPaths.at(std::clamp(*level / 10, 0, 5)) : "N/A";
}

Topology Nvml::topology() const {
  Topology all;
  for (int index = 0; index < count_; ++index) {
    Bits cpus{};
    Bits nodes{};
    const nvml::Handle own = library_->handle(index);
    const bool has_cpus = library_->works(nvml::kCpus, own, cpus.size(), cpus.data());
    const bool has_nodes =
        library_->works(nvml::kNodes, own, nodes.size(), nodes.data(), nvml::kNodeScope);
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
    const std::string own = library_->bus(index);
    if (!own.empty() && bus.ends_with(own)) return index;
  }
  return {};
}

}  // namespace burnish::doctor
